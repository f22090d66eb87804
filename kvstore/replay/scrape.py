"""What SGLang's and vLLM's Prometheus metrics tell about a run."""

import re
from collections import defaultdict
from math import isfinite

from prometheus_client.parser import text_string_to_metric_families

NAMES = {
    "sglang:num_queue_reqs": "queue",
    "vllm:num_requests_waiting": "queue",
    "sglang:token_usage": "hbm_used",
    "vllm:kv_cache_usage_perc": "hbm_used",
    "sglang:forward_execution_seconds_total": "busy_s",
    "sglang:load_back_bytes_total": "link_bytes",
    "vllm:kvstore_loaded_bytes_total": "link_bytes",
    "sglang:max_total_num_tokens": "hbm_tokens",
    "sglang:page_size": "page_size",
    "vllm:cache_config_info": "",  # these two are read by their labels
    "vllm:prompt_tokens_by_source_total": "",
}
VLLM_SOURCES = {
    "local_cache_hit": "hbm",
    "external_kv_transfer": "cached",
    "local_compute": "recompute",
}
WANTED = re.compile(rf"^(?:{'|'.join(NAMES)})[{{ ].*\n?", re.MULTILINE)  # parsing all is slow

Sample = dict[str, list[float]]  # a value for each rank or other label; absent if not reported


def parse(text: str) -> Sample:
    """Raises ValueError if it is not in Prometheus's format."""
    found: defaultdict[str, list[float]] = defaultdict(list)
    for family in text_string_to_metric_families("".join(WANTED.findall(text))):
        for name, labels, value, *_ in family.samples:
            if not (isfinite(value) and 0 <= value < 2**62):
                continue
            if key := NAMES.get(name) or VLLM_SOURCES.get(labels.get("source", "")):
                found[key].append(value)
            elif (size := labels.get("block_size", "")).isdecimal():
                found["page_size"].append(int(size))
                if (blocks := labels.get("num_gpu_blocks", "")).isdecimal():
                    found["hbm_tokens"].append(int(size) * int(blocks))
    return dict(found)


def growth(before: Sample, after: Sample, key: str) -> float | None:
    """Of a counter. Unknown if a scrape failed, or a restart set it back."""
    grown = sum(after[key]) - sum(before.get(key, ())) if before and key in after else -1
    return grown if grown >= 0 else None
