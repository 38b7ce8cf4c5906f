"""Conventional column names, templates such as ``prob_<class>``, and name matching."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

_OUTPUT = (
    r"(?:class[_ ]?|y[_ ]?|pred(?:ict|icted)?[_ ]?)?"
    r"(?:logits?|log[_ ]?prob(?:s|a|ability|abilities)?|prob(?:s|as?|ability|abilities)?|scores?)"
    r"|(?:y_)?\.?pred(?:s|ictions?)?|outputs?|softmax|conf(?:idences?)?"
)
_PREFIX = re.compile(rf"(?:{_OUTPUT}|pr?)(?:[_. :=-]+|(?=\d+$))(?=.)", re.IGNORECASE)
_SUFFIX = re.compile(rf"(?<=.)[_. :-]+(?:{_OUTPUT})$", re.IGNORECASE)
_BRACKETS = re.compile(rf"((?:{_OUTPUT}|pr?) ?[(\[]).+([)\]])", re.IGNORECASE)
_LABELS = re.compile(
    r"((true|actual|gold|gt) )?(labels?|class|targets?|category|y)( (id|ids|idx|index|name|true))?"
    r"|truth|ground truth|true|actual|gold|gt|obs|observed"
)
_INDEXES = re.compile(r"|unnamed \d+|index( level \d+)?|level \d+|idx|row ?(names?|number|no)?|no")
_IDS = re.compile(r"(.+ )?(id|uid|uuid)|key|name|sample|(image|img|file)( ?(name|path))?|path")
_PREDICTED = re.compile(
    r"(y )?pred(s|ictions?|icted)?( (label|class|id|idx))?|y hat|argmax|top ?1?( label| class)?"
)
_CONFIDENCES = re.compile(
    r"((max|top ?1?|pred(iction|icted)?) )?conf(idence)?( score)?"
    r"|(max|top ?1?) (prob|proba|probability|logit|score)|(prob|proba|probability|logit|score) max"
)
_METADATA = re.compile(
    r"(is )?correct|fold|split|resample|epoch|step|seed|batch|group|timestamp|sum|total|labels?"
    r"|entropy|margin|uncertainty|loss|nll|(sample )?weight|latency( ms)?|p value"
    r"|(pred(iction|icted)? )?(prob|proba|probability|score)|logit"
    r"|(logit|prob|score) (min|mean|sum|std|entropy|margin|norm|gap|var|range|logsumexp|lse)"
)
_COUNTS = re.compile(r"(.+ )?(counts?|freq|frequency)|n|(n|num) .+|support|size")


def normalize_name(name: str) -> str:
    """Return lower-case words, so that 'TrueLabel' equals 'true_label'."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return re.sub(r"[\s_.:#-]+", " ", spaced).strip().casefold()


def is_label_name(name: str) -> bool:
    return bool(_LABELS.fullmatch(normalize_name(name)))


def is_index_name(name: str) -> bool:
    return bool(_INDEXES.fullmatch(normalize_name(name)))


def is_id_name(name: str) -> bool:
    is_id = is_index_name(name) or bool(_IDS.fullmatch(normalize_name(name)))
    return is_id and not (is_label_name(name) or is_metadata_name(name))


def is_predicted_label_name(name: str) -> bool:
    return bool(_PREDICTED.fullmatch(normalize_name(name)))


def is_confidence_name(name: str) -> bool:
    """Return whether `name` denotes the score of the predicted label."""
    return bool(_CONFIDENCES.fullmatch(normalize_name(name)))


def is_label_score_name(name: str) -> bool:
    """Return whether `name` may denote the score of the true or predicted label: 'prob_true'."""
    template = get_template(name)
    role = template.strip(name)
    return template != Template() and (is_label_name(role) or is_predicted_label_name(role))


def is_metadata_name(name: str) -> bool:
    """Return whether `name` is commonly exported with logits, such as 'fold' or 'confidence'."""
    normalized = normalize_name(name)
    return any(pattern.fullmatch(normalized) for pattern in (_METADATA, _PREDICTED, _CONFIDENCES))


def is_output_name(name: str) -> bool:
    """Return whether `name` denotes a model's outputs, such as 'logits' or 'scores'."""
    return bool(re.fullmatch(_OUTPUT, name, re.IGNORECASE))


def is_count_name(name: str) -> bool:
    return bool(_COUNTS.fullmatch(normalize_name(name)))


class Template(NamedTuple):
    """The case-folded text before and after the class name in a column name."""

    prefix: str = ""
    suffix: str = ""

    def matches(self, name: str) -> bool:
        folded = name.casefold()
        has_affixes = folded.startswith(self.prefix) and folded.endswith(self.suffix)
        return has_affixes and len(folded) > len(self.prefix) + len(self.suffix)

    def strip(self, name: str) -> str:
        return name[len(self.prefix) : len(name) - len(self.suffix)]

    @property
    def priority(self) -> int:
        """0 for logits, 1 for probabilities and 2 for affixes that metadata may also have."""
        affixes = self.prefix + self.suffix
        return 0 if "log" in affixes else 1 if "prob" in affixes else 2


def get_template(name: str) -> Template:
    """Return the conventional affixes of `name`, such as the 'prob_' of 'prob_cat'."""
    if match := _BRACKETS.fullmatch(name):
        return Template(match[1].casefold(), match[2])
    if match := _PREFIX.match(name):
        return Template(prefix=match[0].casefold())
    match = _SUFFIX.search(name)
    return Template(suffix=match[0].casefold() if match else "")


def find_template(header: Sequence[str], class_names: Sequence[str]) -> Template | None:
    """Return the template that gives every class a column of `header`, if one stands out."""
    available = {name.casefold() for name in header}
    expected = [name.casefold() for name in class_names]
    if not expected or "" in expected:
        return None
    if available.issuperset(expected):
        return Template()
    longest = max(expected, key=len)
    pattern = re.compile(rf"(|.*[\W_]|\D*(?=\d)){re.escape(longest)}(|[\W_].*)")
    candidates = {Template(*match.groups()) for match in map(pattern.fullmatch, available) if match}
    found = sorted(
        (t for t in candidates if all(t.prefix + n + t.suffix in available for n in expected)),
        key=lambda template: template.priority,
    )
    is_tied = len(found) > 1 and found[0].priority == found[1].priority
    return found[0] if found and not is_tied else None


def match_names(names: Iterable[str], expected: Sequence[str]) -> np.ndarray:
    """Return each name's index in `expected`, or -1. Case is ignored where one name matches."""
    exact = {name: index for index, name in enumerate(expected)}
    folded: dict[str, int] = {}
    for index, name in enumerate(expected):
        folded[name.casefold()] = -1 if name.casefold() in folded else index
    return np.array([exact.get(n, folded.get(n.casefold(), -1)) for n in names], dtype=np.intp)


def parse_numbering(names: Sequence[str]) -> np.ndarray | None:
    """Return the numbers of names such as 'class_0', 'class_1', if they count from 0 or 1."""
    matches = [re.fullmatch(r"(\D*)(\d{1,18})(\D*)", name) for name in names]
    if len({match and (match[1], match[3]) for match in matches}) != 1 or not matches[0]:
        return None
    numbers = np.array([int(match[2]) for match in matches if match])
    is_consecutive = np.array_equal(np.sort(numbers) - numbers.min(), np.arange(len(names)))
    return numbers if numbers.min() <= 1 and is_consecutive else None


def parse_class_names(names: Sequence[str]) -> np.ndarray:
    """Return the names as an array, of integers if they all spell one."""
    are_integers = all(re.fullmatch(r"0|-?[1-9]\d{0,17}", name) for name in names)
    return np.array([int(name) for name in names] if are_integers else names)


def list_distinct_labels(labels: np.ndarray | None) -> list[str]:
    """Return the distinct labels as text, with 1.0 written as 1."""
    if labels is None or labels.ndim != 1:
        return []
    return sorted({str(label).removesuffix(".0") for label in set(labels.tolist())})


def is_one_based(labels: np.ndarray, class_count: int) -> bool:
    """Return whether the labels range from 1 to `class_count`, which no column index does."""
    is_integer = labels.ndim == 1 and labels.dtype.kind in "iu" and labels.size > 0
    return is_integer and (labels.min(), labels.max()) == (1, class_count)


def match_labels(labels: np.ndarray, class_names: np.ndarray | None) -> np.ndarray:
    """Give text labels the spelling of the class names, or parse them if they are numbers."""
    if labels.shape[1:] == (1,):
        labels = labels[:, 0]
    if labels.dtype.kind == "U" and labels.ndim == 1:
        distinct, inverse = np.unique(labels, return_inverse=True)
        if class_names is not None and class_names.dtype.kind == "U":
            indices = match_names(distinct.tolist(), class_names.tolist())
            if (indices >= 0).all() or not np.strings.isdecimal(distinct).all():
                distinct = np.where(indices >= 0, class_names[indices], distinct)
            if np.isin(distinct, class_names).all():
                return distinct[inverse]
        elif set(np.strings.lower(distinct).tolist()) <= {"true", "false"}:
            distinct = np.strings.lower(distinct) == "true"
        with suppress(ValueError):
            distinct = distinct.astype(np.float64)
        labels = distinct[inverse]
    if labels.dtype.kind == "f" and np.isfinite(labels).all() and not (labels % 1).any():
        labels = labels.astype(np.int64)
    if (
        class_names is not None
        and class_names.dtype.kind == "U"
        and is_one_based(labels, len(class_names))
    ):
        numbers = parse_numbering(class_names.tolist())
        if numbers is not None and (numbers == np.arange(1, len(numbers) + 1)).all():
            return class_names[labels - 1]
    return labels
