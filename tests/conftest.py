import gc
import importlib.util
import os
import shutil
import sys
from collections import defaultdict
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.support.needs import missing

pytest.register_assert_rewrite("tests.trainers.conformance")
pytest_plugins = ["tests.support.reads", "tests.support.seeds"]

ROOT = Path(__file__).parent.parent
IS_LEGACY = importlib.util.find_spec("petastorm") is not None
# These import PyTorch or a table format, which the legacy environment lacks.
collect_ignore_glob = (
    [
        "adapters/torch/*",
        "histories/*",
        "project/test_benchmark.py",
        "tables/*",
        "trainers/*",
        "*/test_torch.py",
        "validation/test_loaders.py",
        "*/test_virtual_shards.py",
    ]
    if IS_LEGACY
    else []
)

os.environ.update(
    SPARK_LOCAL_IP="127.0.0.1",
    AWS_EC2_METADATA_DISABLED="true",
    NO_GCE_CHECK="true",
    HF_DATASETS_OFFLINE="1",
    HF_HUB_OFFLINE="1",
    PYSPARK_PYTHON=sys.executable,
    TF_CPP_MIN_LOG_LEVEL="3",
    TF_ENABLE_ONEDNN_OPTS="0",
    # Idle threads would spin, on cores that other tests need.
    OMP_WAIT_POLICY="PASSIVE",
    OPENBLAS_THREAD_TIMEOUT="4",
    PYTHONPATH=os.pathsep.join([str(ROOT), str(ROOT / "tests" / "support" / "startup")]),
    # Spark's jobs here are too short to repay the JVM's optimising compiler, or its collector's threads.
    JAVA_TOOL_OPTIONS=f"-XX:TieredStopAtLevel=1 -XX:+UseSerialGC {os.environ.get('JAVA_TOOL_OPTIONS', '')}",
)

gc.set_threshold(100_000)  # As sitecustomize.py does for the processes that start from here.

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    def belongs_here(item):
        needs_petastorm = item.get_closest_marker("legacy") is not None
        return (needs_petastorm or item.get_closest_marker("both")) if IS_LEGACY else not needs_petastorm

    config.hook.pytest_deselected(items=[item for item in items if not belongs_here(item)])
    items[:] = filter(belongs_here, items)
    # The files with the greatest share of slow tests go first, so that no core waits for one at the end.
    marks = defaultdict(list)
    for item in items:
        marks[item.path].append(item.get_closest_marker("slow") is not None)
    shares = {path: sum(each) / len(each) for path, each in marks.items()}
    items.sort(key=lambda item: (-shares[item.path], item.path))


def pytest_collection_finish():
    gc.freeze()  # Or each full garbage collection would walk all of TensorFlow's and PyTorch's objects.


def pytest_runtest_logfinish():
    """To destroy a tf.data iterator can take as long as it has lived, so none is left for a later test."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def global_seed_unset():
    """An unseeded shuffle() follows TensorFlow's global seed, so no test may leave one to the next."""
    yield
    tf = sys.modules.get("tensorflow")
    if tf and tf.compat.v1.random.get_seed(None)[0] is not None:
        tf.random.set_seed(None)


@pytest.fixture(scope="session")
def shared_data():
    folder = ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        missing("the public test files are not beside the checkout, in ../shared/data")
    return folder


@pytest.fixture(scope="session")
def legacy_python():
    """The interpreter of the environment in which Petastorm itself runs."""
    python = ROOT / ".venv" / "legacy" / "bin" / "python"
    if not python.exists():
        missing("the legacy environment is not set up; scripts/test does that")
    return str(python)


@pytest.fixture(scope="session")
def spark(tmp_path_factory):
    if shutil.which("java") is None and "JAVA_HOME" not in os.environ:
        pytest.fail(
            "Spark needs Java 17: apt-get install openjdk-17-jre-headless, or brew install openjdk@17"
        )
    from pyspark.sql import SparkSession

    session = (
        SparkSession.builder.master("local[2]")
        .config("spark.ui.enabled", "false")
        .config("spark.ui.showConsoleProgress", "false")
        .config("spark.driver.host", "127.0.0.1")
        .config("spark.sql.shuffle.partitions", "2")
        .config("spark.sql.warehouse.dir", str(tmp_path_factory.mktemp("warehouse")))
        .getOrCreate()
    )
    yield session
    session.stop()
