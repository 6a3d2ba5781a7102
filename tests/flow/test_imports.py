import subprocess
import sys

SCRIPT = """
import sys
import isofm

isofm.Convention, isofm.couple, isofm.guided, isofm.isokinetic, isofm.jump
isofm.map_loss, isofm.sample, isofm.straightness, isofm.trajectory
isofm.endpoint_loss, isofm.FeatureMoments, isofm.FrechetLoss
print(*{name.split(".")[1] for name in sys.modules if name.startswith("isofm.")})
"""


def test_flow_functions_import_only_flow_and_utils():
    result = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=True)
    assert set(result.stdout.split()) == {"flow", "utils"}
