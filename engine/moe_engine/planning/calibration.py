"""Every fitted or assumed figure of the speed model.

docs/performance.md compares its results with measurements, and says how to repeat that.
"""

# Percentages of the experts cached, and of decoding's choices that the engine's cache then hits:
# on standins/traces/synthetic-typical.npy, on that trace narrowed to 32, 128 and 64 experts, and
# on expert-suites/coding-prompts.jsonl.
HIT_CURVES = {
    "qwen35moe": (
        (0, 2.6, 4.5, 8.2, 12.5, 18, 25, 35, 50, 65, 80, 100),
        (0, 25.7, 38.7, 54.9, 66.4, 74.9, 81.5, 87.8, 93.4, 96.7, 98.6, 100),
    ),
    "gpt-oss": ((0, 5, 12.5, 25, 37.5, 50, 65, 80, 100), (0, 15, 33, 54, 68, 78, 87, 94, 100)),
    "glm4moe": ((0, 2.5, 5, 12.5, 25, 50, 65, 80, 100), (0, 18, 28, 52, 72, 89, 94, 98, 100)),
    "deepseek2": ((0, 5, 12.5, 25, 37.5, 50, 65, 80, 100), (0, 27, 46, 65, 77, 85, 92, 96, 100)),
    "granitemoe": ((0, 10.3, 20.8, 41.5, 62.3, 83, 100), (0, 21.5, 40.1, 68.7, 88.7, 98, 100)),
}
HIT_CURVES["gemma4"] = HIT_CURVES["glm4moe"]  # 8 of 128 experts too
EXCLUSIVE_MISSES = 1.18  # VRAM misses more often when its experts must be written back to leave

# The card, fitted to the Qwen3.6 stand-in on an H200: on 16 multiprocessors for the work that one
# does in a clock, and on all 132 for what does not scale.
# Decoding. A product is one multiplication and one addition.
TRUNK_PRODUCTS = 19.0
EXPERT_PRODUCTS = 15.0
ATTENTION_PRODUCTS = 50.0
LATENT_PRODUCTS = 120.0  # on GLM-4.7-Flash's; its heads share each decoded latent
STATE_BYTES = 11.0  # of recurrent state
FURTHER_ROW_COST = 0.12  # of the first row's arithmetic in the trunk and in attention
VRAM_SHARE = 0.85  # of the memory's rate
LAYER_SECONDS = 68e-6  # a layer's small kernels, and its round trip to the host
STEP_SECONDS = 0.3e-3  # the host's work between two steps
# Prompts
INT8_PRODUCTS = 660.0  # with weights
F16_PRODUCTS = 390.0  # in attention
PROMPT_STATE_BYTES = 250.0  # of recurrent state, for each token
ROW_VALUES = 0.22  # of the residual in each layer: norms, rounding and sums
STREAM_VALUES = 0.13  # of gated streams, in each layer; on Qwen4's, with its sparse attention
TILE_SECONDS = 1.0e-3  # for each layer and tile
# Assumed: what the kernels can get of tensor cores that are slower than the H200's.
TENSOR_SHARE = 0.7

# The host, fitted to six Xeon cores.
LONE_READ_SHARE = 0.75  # of the disk's rate, when one expert is read at a time
PREFETCH_GAIN = 0.2  # of decoding's wait for the disk, where 64% of the misses are foreseen
READ_AHEAD_SHARE = 0.81  # of the disk's rate, while a prompt reads ahead
CPU_SHARE = 0.53  # of the RAM's rate, when threads go through one small matrix after another
# Fitted to one EPYC core.
CPU_PRODUCTS_PER_BYTE = 2.5  # in prompts, for each byte a second of the RAM's rate
# A row of the n-gram table costs this much of the disk's rate. One of 4 GB/s read 170,000 a second.
SMALL_READ_BYTES = 24 << 10

# Drafts, all assumed.
HEAD_CHANCE = 0.72  # that a guess is right, if those before it are
COPY_CHANCE = 0.95  # the same for a lookup, while the reply copies text
SHARED_EXPERTS_POWER = 0.75  # n rows of a sequence use n to this power times one row's experts
