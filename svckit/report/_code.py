"""Generate the Python code that reproduces a report, and that deploys its predictor."""

from collections.abc import Mapping
from dataclasses import dataclass

from svckit.files import LogitsData, is_table
from svckit.predictor import SetPredictor

DEPLOYMENT_CODE = """\
predictor.fit(data.take(rows.deploy))
predictor.save('predictor.npz')

# In production:
predictor = svckit.SetPredictor.load('predictor.npz')
sets = predictor.predict_labels(new_logits)"""


@dataclass(frozen=True)
class DataProvenance:
    """The origin of a report's rows, for the code and the commands on its page.

    Parameters
    ----------
    lines : list of str
        Python lines that define ``data``, a `LogitsData`, and with separate test rows,
        ``test_logits`` and ``y_test``.
    options : dict of str to str
        The Python expression of each of ``classes``, ``train_counts`` and ``logit_prior`` that is
        not taken from ``data``.
    name : str, optional
        The name of the input, for the page's title.
    command : str, optional
        The shell command that made the report.
    """

    lines: list[str]
    options: dict[str, str]
    name: str | None = None
    command: str | None = None


def describe_arguments(
    inputs: Mapping[str, object], metadata: Mapping[str, object], has_all_columns: bool
) -> DataProvenance:
    """Return the provenance of the arguments of `make_report`, each under its parameter name."""
    options = {name: name for name, value in metadata.items() if value is not None}
    names = [name for name, value in inputs.items() if value is not None]
    lines = [f"# As given to make_report: {', '.join([*names, *options])}."]
    logits, y = inputs["logits"], inputs["y"]
    if isinstance(y, LogitsData):
        lines.append("test_logits, y_test = y, None")
    elif inputs["test_logits"] is not None and inputs["y_test"] is None:
        lines.append("y_test = None")
    has_labels = y is not None and not isinstance(y, LogitsData)
    if isinstance(logits, LogitsData) and not has_labels:
        lines.append("data = logits")
    elif is_table(logits):
        arguments = "logits" + ", svckit.validation.to_numpy(y)" * has_labels
        arguments += ", classes=classes" * ("classes" in options and has_all_columns)
        lines.append(f"data = svckit.files.as_logits_data({arguments})")
    else:
        lines.append(
            "data = svckit.files.LogitsData(*map(svckit.validation.to_numpy, (logits, y)))"
        )
    return DataProvenance(lines, options)


def format_reproduction_code(
    predictor: SetPredictor, provenance: DataProvenance, has_test_part: bool
) -> str:
    """Return the lines that define ``rows``, ``predictor`` and its evaluation, ``result``."""
    defaults = SetPredictor()

    def format_changed(*names: str) -> dict[str, str]:
        values = {name: getattr(predictor, name) for name in names}
        return {k: repr(v) for k, v in values.items() if v != getattr(defaults, k)}

    options = provenance.options | format_changed("unknown_label", "input_type", "check_columns")
    options["random_state"] = repr(predictor.random_state)
    target = {name: repr(getattr(predictor, name)) for name in ("method", "coverage", "alpha")}
    target |= format_changed("confidence")
    split_options = ", by_class=True" * (predictor.coverage == "class_wise")
    split_options += ", test=False" * (not has_test_part)
    test = "data.take(rows.test)" if has_test_part else "test_logits, y_test"
    lines = [
        "import svckit",
        "",
        *provenance.lines,
        "options = dict(",
        *(f"    {name}={value}," for name, value in options.items()),
        ")",
        f"rows = svckit.report.split_rows(data{split_options}, **options)",
        "predictor = svckit.SetPredictor(",
        f"    {', '.join(f'{name}={value}' for name, value in target.items())}, **options",
        ")",
        "predictor.fit(data.take(rows.calibrate))",
        f"result = predictor.evaluate({test})",
        "print(result)",
    ]
    return "\n".join(lines)
