import os
import re

import pytest
from hypothesis import HealthCheck, settings

from tests import hosts

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ["LSTMC_CACHE"] = "off"

# A busy machine must not fail a property.
settings.register_profile(
    "untimed", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("untimed")


def pytest_addoption(parser):
    hosts.add_options(parser)


def pytest_configure(config):
    patch = pytest.MonkeyPatch()
    config.add_cleanup(patch.undo)
    hosts.pretend(config.option, patch)


def pytest_report_header():
    return hosts.description()


@pytest.fixture(params=["interpreter", "llvm"])
def backend(request):
    return request.param


def _fail_if_skipped_in_ci(report):
    """CI installs every tool and has the cases, so a skip there hides a test that should have run."""
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"
        report.longrepr = f"skipped, which CI does not allow: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _fail_if_skipped_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    # These have no wheel for the newest CPython.
    if report.failed and (missing := re.search("No module named '(h5py|keras|onnxruntime)'", str(report.longrepr))):
        report.outcome, report.longrepr = "skipped", (str(collector.path), 0, f"needs {missing[1]}")
    return _fail_if_skipped_in_ci(report)
