"""Sets of next tokens from a Hugging Face language model: 50,257 classes with a very long tail.

    pip install torch transformers
    python examples/gpt2_next_tokens.py

The first run downloads distilgpt2 (about 350 MB). The text is Python's own language reference.

The guarantee needs calibration rows and new rows to be exchangeable. Tokens of one text are not:
adjacent tokens share their context. The split is therefore by passage, so that no test token is
adjacent to a calibration token. Coverage is near the target, but varies more than the intervals
indicate. Calibrate again for another kind of text.
"""

import argparse
from pydoc_data.topics import topics

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from svckit import SetPredictor

PASSAGE_TOKENS = 64
PROMPT = "An exception is raised when the name is not"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a directory")
    parser.add_argument("--passages", type=int, default=32, help="for calibration, and for test")
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model).eval()
    # Some topics repeat others, and a passage must not be in both parts.
    paragraphs = {" ".join(p.split()) for text in topics.values() for p in text.split("\n\n")}
    tokens = tokenizer(sorted(paragraphs), truncation=True, max_length=PASSAGE_TOKENS + 1)
    passages = np.array([ids for ids in tokens["input_ids"] if len(ids) > PASSAGE_TOKENS])
    passages = torch.from_numpy(np.random.default_rng(0).permutation(passages))

    @torch.inference_mode()
    def compute_token_logits(ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the logits at each position, and the true next token."""
        return model(ids[:, :-1]).logits.flatten(0, 1), ids[:, 1:].flatten()

    cal, test = map(compute_token_logits, passages[: 2 * args.passages].chunk(2))
    print(f"{len(cal[1]):,} tokens calibrate and {len(test[1]):,} test; the target is 0.8.")
    for method in ("top_k", "aps", "lac", "auto"):
        predictor = SetPredictor(method, alpha=0.2).fit(*cal)
        report = predictor.evaluate(*test)
        print(f"{method:6} coverage {report.coverage:.3f}, {report.mean_size:,.1f} tokens per set")

    with torch.inference_mode():
        logits = model(**tokenizer(PROMPT, return_tensors="pt")).logits[:, -1]
    (ids,) = predictor.predict_labels(logits)
    print(f"\n{PROMPT!r} has a set of {len(ids)} next tokens, starting with:")
    print([tokenizer.decode(token) for token in ids[:10]])


if __name__ == "__main__":
    main()
