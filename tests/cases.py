"""Models with known outputs, kept outside the repository in the folder that LSTMC_CASES names."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).resolve().parent.parent
CASES = Path(os.environ.get("LSTMC_CASES") or ROOT.parent / "shared" / "cases")
ABSENT = f"no test cases in {CASES}; set LSTMC_CASES"


class Case:
    def __init__(self, name):
        if not CASES.is_dir():
            pytest.skip(ABSENT)
        self.folder = CASES / name
        self.model = self.folder / "model.onnx"
        self.settings = json.loads((self.folder / "case.json").read_text())
        self.options = {key: self.settings[key] for key in ("constants", "shapes") if key in self.settings}

    def has(self, stem):
        return (self.folder / f"{stem}.npz").exists()

    def arrays(self, stem):
        with np.load(self.folder / f"{stem}.npz") as archive:
            return dict(archive)

    def assert_matches(self, outputs, stem="expected"):
        for name, expected in self.arrays(stem).items():
            assert outputs[name].shape == expected.shape, name
            tolerances = {key: self.settings[key] for key in ("rtol", "atol")}
            np.testing.assert_allclose(outputs[name], expected, err_msg=name, **tolerances)


def case_names(*groups, having="case.json"):
    """Parameters for `Case`. Without the folder there is one, so that the test shows as skipped."""
    names = [f"{g}/{path.parent.name}" for g in groups for path in sorted(CASES.glob(f"{g}/*/{having}"))]
    return names or [pytest.param(None, marks=pytest.mark.skip(reason=ABSENT))]
