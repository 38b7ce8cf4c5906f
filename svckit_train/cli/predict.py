"""`svckit-train predict RUN_DIRECTORY INPUT`: write the prediction sets of new raw rows."""

import sys
from argparse import Namespace
from collections.abc import Iterator

import numpy as np

from svckit import SetPredictor, files
from svckit.validation import check_count
from svckit_train._inference import predict_batches
from svckit_train._runs.directory import LOG_FILE
from svckit_train._saved_model import load_run
from svckit_train.cli.run import PREDICTOR
from svckit_train.data import prepare_dataset
from svckit_train.data.unlabeled import read_unlabeled_path


def write_prediction_sets(args: Namespace) -> None:
    """Write one set per input row, beside the row's index and its id, text or path."""
    batch_size = check_count("--batch-size", args.batch_size)
    run_files = (args.run / name for name in ("cal.npz", "test.npz", LOG_FILE, PREDICTOR))
    if args.output and args.output.resolve() in {p.resolve() for p in (args.input, *run_files)}:
        raise ValueError(f"--output {args.output} is the input or a file of the run. Change it.")
    if not (args.run / PREDICTOR).is_file():
        raise FileNotFoundError(
            f"{args.run} has no {PREDICTOR}. Pass the --out directory of a finished svckit-train "
            "command; to finish one, repeat it with --resume."
        )
    predictor = SetPredictor.load(args.run / PREDICTOR)
    run = load_run(args.run, device=args.device)
    data, columns = read_unlabeled_path(
        args.input, run.preprocessing, args.text_column, args.inputs, args.keep, args.encoding
    )

    def generate_batches() -> Iterator[files.LogitsData]:
        outputs = predict_batches(
            run.model,
            prepare_dataset(data, run.model),
            batch_size,
            workers=args.workers,
            progress_label=None if args.quiet or not args.output else "predict",
        )
        for index, batch in enumerate(outputs):
            rows = index * batch_size + np.arange(len(batch.logits))
            kept = {name: values[rows] for name, values in columns.items()}
            logits = batch.logits.cpu().numpy()
            yield files.LogitsData(logits, ids=rows, id_name="row", kept_columns=kept)

    row_count = files.write_sets(args.output, predictor, generate_batches(), alpha=args.alpha)
    if args.output and not args.quiet:
        print(f"Wrote the sets of {row_count:,} rows to {args.output}.", file=sys.stderr)
