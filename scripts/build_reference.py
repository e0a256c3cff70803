"""Write docs/reference.md from the docstrings. A test checks that the stored page is current."""

import inspect
import re
from functools import cached_property
from pathlib import Path

import gpcalib as gc

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"

# Results that users read but never construct.
RESULTS = (
    gc.Emulator, gc.FittedEmulator, gc.WrappedEmulator, gc.CrossValidation, gc.Entries,
    gc.Posterior, gc.Prediction, gc.Reality, gc.Program, gc.Chains, gc.Forecast, gc.Ranking,
    gc.Front, gc.Plan, gc.Robustness, gc.Check, gc.Sensitivity, gc.problems.SuiteProblem,
    gc.BestFit, gc.Flag, gc.Misfit, gc.Selection, gc.Campaign,
    gc.SamplerRecord, gc.problems.Law, gc.problems.Trial,
)  # fmt: skip
SECTIONS = {
    "emulation": "Emulators",
    "model": "The model",
    "calibration": "Calibration",
    "planning": "Planning",
    "diagnostics": "Diagnostics",
    "reports": "Reports",
    "storage": "Saving and loading",
    "kernels": "`gpcalib.kernels`",
    "problems": "`gpcalib.problems`",
    "samplers": "The sampler's record",
    "numerics": "Errors",
}
# Members that only the package itself calls.
INTERNAL = """
    believing by_name check_unchanged constrained correlation cost custom_fit dependent derived
    draw evaluate exact feasible forward involved labels likelihood links locate_parameters
    log_errors log_prob mean_cost mean_work moments predictor private_copy resembles scalars scaled
    screen sds setup slopes split spread_points standardised_covariance standardised_mean steps
    doubts sd_over_range
    in_users_terms sentences experiments points surrogate survey unknowns white work
""".split()  # noqa: SIM905


def signature(item):
    stated = [p for p in inspect.signature(item).parameters.values() if p.name != "self"]
    bare = inspect.Signature([p.replace(annotation=p.empty) for p in stated])
    return re.sub(
        r"Discrepancy\(.*?\)", "Discrepancy()", re.sub(r"<function .*? at \w+>", "...", str(bare))
    )


def markdown(item):
    text = inspect.cleandoc(item.__doc__)
    text = re.sub(r"^(Args|Attributes|Raises):$", r"*\1*\n", text, flags=re.MULTILINE)
    text = re.sub(r"^    (\w[\w, ]*): ", r"- `\1`: ", text, flags=re.MULTILINE)
    return re.sub(r"^        ", "  ", text, flags=re.MULTILINE)


def entry(item):
    called = item not in RESULTS and item is not gc.ConvergenceError
    lines = [
        f"### {item.__name__}",
        *[f"`{item.__name__}{signature(item)}`" for _ in range(called)],
        markdown(item),
    ]
    for name, member in vars(item).items() if inspect.isclass(item) else ():
        is_property = isinstance(member, property | cached_property)
        member = getattr(member, "__func__", member)
        public = not name.startswith("_") and name not in INTERNAL
        public &= (item, name) not in ((gc.Emulator, "mean"), (gc.CalibrationModel, "log_evidence"))
        if public and (is_property or inspect.isfunction(member)) and member.__doc__:
            lines.append(
                f"**`.{name}{'' if is_property else signature(member)}`** {markdown(member)}"
            )
    return "\n\n".join(lines)


def page():
    modules = gc, gc.kernels, gc.problems
    items = [getattr(module, name) for module in modules for name in module.__all__]
    items = [item for item in items if callable(item) and item not in RESULTS] + list(RESULTS)
    parts = ["# Reference", "Built from the docstrings by `python scripts/build_reference.py`."]
    for layer, title in SECTIONS.items():
        parts += [
            f"## {title}",
            *(entry(item) for item in items if item.__module__.split(".")[1] == layer),
        ]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
