"""A mixture beside one table, and decode_images beside Hugging Face's datasets."""

from benchmarks.measuring import medians, megabytes, ratio, show
from benchmarks.scaling import ours
from benchmarks.workloads import WORKLOADS, made


def mixtures(settings):
    rows = settings.rows(3 * WORKLOADS["table"].rows)
    folder = made(settings.data, "table", rows, settings.rows(WORKLOADS["table"].group_rows))
    cases = {"one table": ours(folder, contender="batches"), "three mixed": ours(folder, contender="mixture")}
    return _compare(settings, "a mixture", cases, rows)


def images(settings):
    rows = settings.rows(WORKLOADS["photographs"].rows)
    folder = made(settings.data, "photographs", rows)
    theirs = {"contender": "hugging_face_photographs", "url": folder.as_uri(), "name": "photographs"}
    cases = {
        "datasets and DataLoader": theirs,
        "decode_images": ours(folder, "photographs", contender="loader", decode_images={"image": (224, 224)}),
    }
    return _compare(settings, "photographs, resized to 224x224", cases, rows)


def _compare(settings, title, cases, rows):
    results = medians(settings, {label: (arguments, rows) for label, arguments in cases.items()})
    first = next(iter(results.values()))
    lines = [(k, f"{r['speed']:,.0f}", ratio(r, first), megabytes(r)) for k, r in results.items()]
    show(title, ("case", "rows/s", "ratio", "peak MB"), lines)
    return results
