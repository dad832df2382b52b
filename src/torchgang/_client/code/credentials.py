"""Which of a project's files hold credentials: by their names, or by what is in them."""

import fnmatch
import os
import re
import sys
from collections.abc import Iterable

REASON = "it may hold secrets"
_ANYTHING = (
    *(".env", ".env.*", "*.env", ".envrc", ".secrets"),
    *(".netrc", "_netrc", ".pypirc", ".npmrc", ".pgpass", ".s3cfg", ".boto"),
    *(".git-credentials", ".databrickscfg", ".vault-token", ".hf_token"),
    *(".ssh", ".aws", ".azure", ".kube", ".gnupg", "id_rsa", "id_dsa", "id_ecdsa", "id_ed25519"),
)
_FILES = (  # a folder of such a name may well be a package
    *("credentials", "*credentials.json", "credentials.y*ml", "client_secret*.json", "kaggle.json"),
    *("*service[-_]account*.json", "*serviceaccount*.json", "secrets.json", "secrets.toml", "secrets.y*ml"),
    *("kubeconfig", "*.kubeconfig", "*.tfstate", "*.key", "*.p12", "*.pfx", "*.jks", "*.keytab", "*.ppk"),
)
_IS_SECRET, _IS_SECRET_FILE = (
    re.compile("|".join(map(fnmatch.translate, names)), re.IGNORECASE).match for names in (_ANYTHING, _FILES)
)
# The first of each pair is a quick test for the second.
_MARKS = {
    b"PRIVATE KEY": re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY( BLOCK)?-----"),
    b'"type"': re.compile(rb'"type"\s*:\s*"(service_account|authorized_user)"'),
    b"refresh_token": re.compile(rb'"refresh_token"\s*:\s*"[^"]'),
    b"aws_secret_access_key": re.compile(rb"(?m)^aws_secret_access_key\s*=\s*[\w/+]{20}"),
    b"client-key-data": re.compile(rb"client-key-data:\s*\w"),
}
_PUBLIC = re.compile(rb"-----BEGIN [A-Z0-9 ]*(CERTIFICATE|PUBLIC KEY|CRL|PARAMETERS)")
_CODE = (".py", ".sh")  # the job cannot do without these
_LARGEST = 64 << 10  # anything larger is data that quotes a key, at most
_told: set[str] = set()


def has_secret_name(name: str, is_folder: bool) -> bool:
    return bool(_IS_SECRET(name) or (not is_folder and _IS_SECRET_FILE(name)))


def has_secret_contents(path: str, data: bytes) -> bool:
    """A `.pem` file travels only if it is plainly public, as a bundle of certificates is."""
    is_pem = path.lower().endswith(".pem")
    if is_pem and not _PUBLIC.search(data):
        return True
    if path.endswith(_CODE) or (len(data) > _LARGEST and not is_pem):
        return False
    return any(word in data and mark.search(data) for word, mark in _MARKS.items())


def tell_of(paths: Iterable[str]) -> None:
    """Each file is named once in a process."""
    if new := sorted(set(paths) - _told):
        _told.update(new)
        names = [os.path.relpath(path) for path in new]
        shown = ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
        print(
            f"torchgang: not sent, as credentials stay on this machine: {shown}. "
            f"To send one, name it: code=['.', {names[0]!r}], or --code on the command line.",
            file=sys.stderr,
        )
