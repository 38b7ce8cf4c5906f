import html
import re

import numpy as np

from tests.simulated import draw

NAMES = ["<b>", "$x$", "=1+1", "猫", "_a&b", "{{ 7 * 7 }}"]
COUNTS = np.array([400, 150, 60, 30, 20, 12])


def simulate_logits(row_count, counts=COUNTS, seed=0):
    return draw(row_count, len(counts), seed, 1.5, counts / counts.sum())


def get_code_block(page, name):
    return html.unescape(re.search(f'<pre id="{name}">(.*?)</pre>', page, re.S)[1])


def run_code(code, **variables):
    exec(code, variables)
    return variables
