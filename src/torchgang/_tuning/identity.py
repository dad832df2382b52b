"""What a resumed search must share with the stored one."""

from dataclasses import dataclass
from typing import Any

from torchgang._checkpoint.store import differences


@dataclass(frozen=True)
class Identity:
    search: dict[str, Any]  # the metric, the grid and the outline of each parameter
    target: dict[str, str]  # a fingerprint
    setup: dict[str, str]  # the gang's size, and digests of the code
    maximize: bool

    @property
    def direction(self) -> str:
        return "maximize" if self.maximize else "minimize"

    def facts(self) -> dict[str, Any]:
        return {"search": self.search, "target": self.target, "setup": self.setup}

    def firm_differences(self, study: Any, facts: dict[str, Any]) -> list[str]:
        theirs = facts["search"]
        found = sorted(key for key in {*self.search, *theirs} if self.search.get(key) != theirs.get(key))
        return found + ([] if study.direction.name.lower() == self.direction else ["the direction"])

    def loose_differences(self, facts: dict[str, Any]) -> list[str]:
        """Those that `force_resume` allows. Code on one side only is named by code that differs."""
        theirs = facts.get("setup", {})
        found = sorted(key for key in self.setup.keys() & theirs if self.setup[key] != theirs[key])
        return [*filter(None, [differences(self.target, facts["target"])]), *found]

    def suits_optuna(self, study: Any, facts: dict[str, Any]) -> bool:
        """A study keeps its direction and each parameter's kind and choices, also after failures."""
        kept = {"the direction", *(key for key in facts["search"] if key.startswith("the parameter"))}
        return not kept.intersection(self.firm_differences(study, facts))
