"""What `profiler/cuda/` copies from torch is what the installed torch's headers say."""

import re
import sys
from pathlib import Path

import pytest
import torch

from retiarii_py.profiler.cuda import attention, autocast, layers


def header(name):
    """Wheels keep the headers in the package, and conda in the environment."""
    for folder in (Path(torch.__file__).parent, Path(sys.prefix)):
        if (path := folder / 'include' / 'ATen' / name).is_file():
            return path.read_text('utf-8')
    pytest.skip(f'this torch was installed without {name}')


# Torch's own code calls these after it has cast their arguments, or they take named dimensions.
NOT_COPIED = re.compile(r'_convolution\.deprecated|_thnn_fused_\w+|_scaled_dot_product_flash_attention|.*[Dd]imname.*')


@pytest.mark.parametrize(
    ('macro', 'policy'),
    [('LOWER_PRECISION_FP', 'half'), ('FP32', 'float'), ('FP32_SET_OPT_DTYPE', 'float result'), ('PROMOTE', 'widest')],
)
def test_autocast_lists(macro, policy):
    [body] = re.findall(rf'#define AT_FORALL_{macro}\(_\)(.*)', header('autocast_mode.h').replace('\\\n', ' '))
    names = {entry.replace(', ', '.') for entry in re.findall(r'_\((.*?)\)', body)}
    ours = {name for name, its_policy in autocast.POLICIES.items() if its_policy == policy}
    assert ours == {name for name in names if not NOT_COPIED.fullmatch(name)}


def test_grouped_queries_in_the_memory_efficient_kernel():
    kernel = header('native/transformers/cuda/mem_eff_attention/kernel_forward.h')
    assert ('q_heads_per_kv' in kernel) == attention.EFFICIENT_TAKES_GROUPS


def test_attention_without_a_batch_dimension():
    assert ('normalize_unbatched_input' in header('native/transformers/sdp_utils_cpp.h')) == attention.FUSES_UNBATCHED


def test_the_fused_rms_norm():
    assert ('_fused_rms_norm_backward' in header('Functions.h')) == layers.FUSES_RMS_NORM
