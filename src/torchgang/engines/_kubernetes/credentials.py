"""What the head of a detached job needs for a `checkpoint_dir` in an object store."""

from collections.abc import Mapping

_S3 = "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "FSSPEC_S3"
_AZURE = ("AZURE_STORAGE_", "FSSPEC_ABFS")
# By the URL's scheme, how the variables' names begin. None of them names a file, which a pod would lack.
_SECRETS = {"s3": _S3, "s3a": _S3, "abfs": _AZURE, "abfss": _AZURE, "az": _AZURE}
_S3_SETTINGS = "AWS_ENDPOINT_URL", "AWS_REGION", "AWS_DEFAULT_REGION", "FSSPEC_S3_ENDPOINT_URL"
_STORES = "AWS_", "AZURE_", "GOOGLE_", "GCSFS_", "FSSPEC_"


def for_head(
    location: str, given: Mapping[str, str], callers: Mapping[str, str], has_own: bool
) -> dict[str, str]:
    """Choose its variables. Secrets come from one source: the job's `env`, the pod itself, or the caller."""
    scheme, is_url, _ = location.rpartition("::")[2].partition("://")
    if not is_url or scheme == "file":
        return {}
    secrets = _SECRETS.get(scheme, ())
    chosen = {name: value for name, value in given.items() if name.startswith(_STORES)}
    wanted: tuple[str, ...] = _S3_SETTINGS if secrets is _S3 else ()
    if not has_own and not any(name.startswith(secrets) and not name.startswith(wanted) for name in chosen):
        wanted += secrets
    return {name: value for name, value in callers.items() if name.startswith(wanted)} | chosen


def has_own(pod: Mapping[str, object], container: Mapping[str, list[dict[str, str]]]) -> bool:
    """Whether the user has given the pod an identity, or variables for a store."""
    names = [variable["name"] for variable in container.get("env", ())]
    return "serviceAccountName" in pod or "envFrom" in container or any(n.startswith(_STORES) for n in names)
