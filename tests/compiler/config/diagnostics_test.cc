#include <random>
#include <set>

#include "compiler/config/keys.h"
#include "compiler/config/text.h"
#include "tests/compiler/config/fixture.h"

namespace mplan {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

// `text` follows a line that extends the minimal config, and has exactly one fault.
struct Case {
  const char* code;
  const char* place;
  const char* text;
  const char* says;
};

std::vector<Case> ValueCases() {
  return {
      {"syntax", "2:19", "train.precision = bf16", R"(train.precision = "bf16")"},
      {"syntax", "2:15", "train.steps = 10,000", "10_000"},
      {"syntax", "2:15", "train.steps = 4 * 1024", "arithmetic"},
      {"syntax", "2:14", "train.steps =", "has no value"},
      {"syntax", "2:19", R"(train.precision = "bf16)", "no closing quote"},
      {"syntax", "2:14", R"(data.paths = "C:\data")", "single quotes"},
      {"syntax", "3:1", "data.split = [1, 2\ntrain.seed = 1", "closing `]`"},
      {"syntax", "2:7", "[train", "expected ']'"},
      {"syntax", "2:6", "train: 3", "`key = value`"},
      {"syntax", "2:1", "; note", "`#`"},
      {"syntax", "2:13", "train.seed =\u00e9", "not a TOML value"},
      {"syntax", "2:19",
       "train.precision = \x93"
       "bf16\x94",
       "save the file as UTF-8"},
      {"duplicate-key", "4:1", "[train]\nseed = 1\nseed = 2", "first defined at case.toml:3:1"},
      {"duplicate-key", "4:1", "[train]\nseed = 1\n[train]", "under the first header"},
      {"unknown-key", "3:1", "[model]\nkv_haeds = 2", "did you mean `model.kv_heads`?"},
      {"unknown-key", "3:1", "[model]\nKV-Heads = 2", "did you mean `model.kv_heads`?"},
      {"unknown-key", "3:1", "[model]\nnum_hidden_layers = 2", "did you mean `model.layers`?"},
      {"unknown-key", "3:1", "[train]\nlearning_rate = 2", "did you mean `optimizer.lr`?"},
      {"unknown-key", "3:1", "[train]\nstop_steps = 2", "`[train]` takes"},
      {"unknown-key", "3:1", "[optimizer]\nwarmup_rate = 2", "`[optimizer]` takes"},
      {"unknown-key", "3:1", "[optimizer]\nwarm_up_stpes = 2", "did you mean `optimizer.warmup_steps`?"},
      {"unknown-key", "3:1", "[parallel]\ndata = 2", "what remains"},
      {"unknown-key", "3:1", "[log]\ncolour = true", "`interval`, `norms_interval` or `tensorboard_dir`"},
      {"wrong-table", "3:1", "[train]\nlr = 1e-3", "belongs in `[optimizer]`"},
      {"wrong-table", "2:1", "schedule = 'cosine'", "`[parallel]` or `[optimizer]`"},
      {"unknown-table", "2:2", "[optimiser]\nlr = 1e-3", "did you mean `[optimizer]`?"},
      {"unknown-table", "2:2", "[profiler]\nranks = 'a'", "`model`, `cluster`"},
      {"unknown-table", "2:2", "[wandb]\nentity = 'a'", "`mtrack`"},
      {"unknown-key", "3:1", "[log]\nwandb_project = 'a'", "`mtrack`"},
      {"unknown-key", "3:1", "[data]\npath = 'a'", "did you mean `data.paths`?"},
      {"unknown-key", "3:1", "[checkpoint]\npath = 'a'", "did you mean `checkpoint.dir`?"},
      {"unknown-key", "3:1", "[log]\ndir = 'a'", "`[log]` takes"},
      {"unknown-key", "3:1", "[model]\ntype = 'a'", "`[model]` takes"},
      {"unknown-value", "2:22", "optimizer.schedule = 'cosin'", R"(did you mean "cosine"?)"},
      {"wrong-type", "2:16", "model.layers = 1.5", "the nearest are 1 and 2"},
      {"wrong-type", "2:16", "model.layers = true", "a whole number, not true"},
      {"wrong-type", "2:16", "train.tokens = '2T'", "without units"},
      {"wrong-type", "2:14", "model.bias = 'maybe'", "`true` or `false`"},
      {"wrong-type", "2:18", "data.split = [1, 'x']", "each item of `data.split`"},
      {"wrong-type", "2:14", "data.split = '9,,1'", "a number"},
      {"wrong-type", "2:11", "cluster = 'aws-p5'", "`cluster.profile`"},
      {"out-of-range", "2:16", "model.layers = 0", "from 1 to 10000, not 0"},
      {"out-of-range", "2:16", "optimizer.lr = nan", "not nan"},
      {"out-of-range", "2:18", "optimizer.clip = inf", "not inf"},
      {"out-of-range", "2:15", "train.steps = 99999999999999999999", "1 to 1e10"},
      {"out-of-range", "2:24", "model.hidden_dropout = 1", "0 to below 1"},
      {"bad-text", "2:18", "job.time_limit = '4h'", "04:00:00"},
      {"bad-text", "2:17", R"(job.partition = "a\nb")", "line breaks"},
      {"bad-text", "2:20", "job.environment = ['NCCL_DEBUG']", "NAME=value"},
      {"bad-text", "2:14", "data.paths = 'caf\xE9'", "save the file as UTF-8"},
      {"no-fp8", "2:19", "train.precision = 'FP8'\ncluster.profile = 'aws-p4d'", "have no FP8 arithmetic"},
      {"conflicting-keys", "2:19", "cluster.gpu_fp8 = false\ncluster.gpu_arch = 'hopper'",
       "remove `cluster.gpu_fp8`"},
      {"fp8-size", "2:20", "model.ffn_hidden = 250\ntrain.precision = 'fp8'",
       "`model.ffn_hidden` to 240 or 256"},
      {"conflicting-keys", "4:1", "[train]\nsteps = 5\ntokens = 1e9",
       "`train.steps` is set at case.toml:3:9"},
      {"unknown-profile", "2:19", "cluster.profile = 'snelius'\nparallel.tensor = 4",
       "did you mean `snellius`?"},
      {"unreadable-file", "2:19", "cluster.profile = '.'", "Is a directory"},
  };
}

std::vector<Case> RuleCases() {
  return {
      {"missing-key", "2:22", "optimizer.schedule = 'wsd'", "`optimizer.wsd_decay_steps`"},
      {"missing-key", "3:9", "[train.ramp_up]\nstart = 8\nincrement = 8", "`train.ramp_up.samples`"},
      {"missing-key", "2:23", "job.container_image = 'a.sif'", "`job.container_runtime`"},
      {"missing-key", "2:25", "job.container_runtime = 'pyxis'", "`job.container_image`"},
      {"missing-key", "3:17", "[data.documents]\nmask_end_loss = true", "`data.documents.end_token`"},
      {"out-of-order", "3:13", "[data.documents]\nend_token = 999999\nmask_end_loss = true",
       "vocabulary's ids"},
      {"out-of-range", "2:21", "model.rope_layers = []", "an empty pattern"},
      {"out-of-range", "2:19", "model.pad_token = 999999", "has no token 999999"},
      {"out-of-range", "2:23", "model.rope_fraction = 0.01", "no column to rotate"},
      {"needs-setting", "3:21", "model.window = 8\nmodel.layer_types = [\"full_attention\"]", "none of the"},
      {"missing-key", "2:24", "model.mla.query_rank = 8", "`model.mla.kv_rank`"},
      {"out-of-order", "2:23", "model.mla.rope_size = 16\nmodel.mla.kv_rank = 8", "both parts together"},
      {"odd-head-size", "2:23", "model.mla.rope_size = 5\nmodel.mla.kv_rank = 8", "to 4 or 6"},
      {"conflicting-keys", "2:18", "model.kv_heads = 4\nmodel.mla = {kv_rank = 8, rope_size = 4}", "to 12"},
      {"conflicting-keys", "2:17", "model.qk_norm = true\nmodel.mla = {kv_rank = 8, rope_size = 4}",
       "no QK norm"},
      {"conflicting-keys", "2:23",
       "model.qk_norm_scope = 'all'\nmodel.qk_norm = true\nmodel.norm = 'layernorm'", "RMSNorm"},
      {"conflicting-keys", "2:21", "optimizer.qk_clip = 100\nmodel.qk_norm = true", "undoes"},
      {"uneven-split", "2:29", "model.delta_net.key_heads = 5\nmodel.layer_types = ['linear_attention']",
       "do not share 5 key heads"},
      {"uneven-split", "2:20",
       "parallel.context = 4\ncluster.nodes = 4\nmodel.delta_net.key_heads = 2\nmodel.layer_types = "
       "['linear_attention']",
       "`parallel.context` to 1 or 2"},
      {"out-of-order", "3:13", "[model.rope_scaling]\nbeta_slow = 64\nfactor = 4\nkind = 'yarn'",
       "at least `beta_slow`"},
      {"out-of-order", "2:20", "model.mtp.layers = 4\nmodel.seq_length = 4", "no label"},
      {"needs-setting", "3:18", "[model.moe]\nbalancing_bias = true\nexperts = 8", "sigmoid"},
      {"missing-key", "3:10", "[model.moe]\ngroups = 2\nexperts = 8\nscoring = 'sigmoid'",
       "`model.moe.top_groups`"},
      {"uneven-split", "3:10", "[model.moe]\ngroups = 8\ntop_groups = 4\nexperts = 8\nscoring = 'sigmoid'",
       "to 1, 2 or 4"},
      {"out-of-order", "3:14",
       "[model.moe]\ntop_groups = 1\ngroups = 4\ntop_k = 3\nexperts = 8\nscoring = 'sigmoid'", "from 2 to 4"},
      {"out-of-range", "3:16", "[model.moe]\ndense_layers = [8]\nexperts = 8", "the layers are 0 to 7"},
      {"out-of-order", "3:16", "[model.moe]\ndense_layers = [3, 7]\nevery = 4\nexperts = 8",
       "none of the 8 layers"},
      {"uneven-split", "2:16", "model.hidden = 200", "200 does not split into 12 heads"},
      {"uneven-split", "2:18", "model.kv_heads = 5", "to 1, 2, 3, 4, 6 or 12"},
  };
}

std::vector<Case> LayoutCases() {
  return {
      {"uneven-split", "3:19", "cluster.gpus_per_node = 8\nparallel.tensor = 8", "to 1, 2 or 4\n"},
      {"uneven-split", "3:19", "cluster.gpus_per_node = 4\nparallel.tensor = 4\nmodel.kv_heads = 6",
       "to 1 or 2\n"},
      {"uneven-split", "3:19", "cluster.gpus_per_node = 3\nparallel.tensor = 3\nmodel.kv_heads = 1",
       "size of 16"},
      {"uneven-split", "3:19", "cluster.gpus_per_node = 4\nparallel.tensor = 4\nmodel.ffn_hidden = 250",
       "250"},
      {"uneven-split", "3:20", "cluster.nodes = 16\nparallel.context = 16", "`model.seq_length` to 32 or 64"},
      {"uneven-split", "3:19", "cluster.gpus_per_node = 4\nparallel.tensor = 4\nmodel.seq_length = 50",
       "or set `parallel.sequence` to false"},
      {"uneven-split", "5:18",
       "cluster.gpus_per_node = 4\nmodel.seq_length = 12\n[parallel]\ntensor_overlap = true\ntensor = 4",
       "`model.seq_length` to 8 or 16"},
      {"uneven-split", "4:17", "cluster.nodes = 4\n[parallel]\ncontext_inner = 3\ncontext = 4",
       "to 1, 2 or 4\n"},
      {"uneven-split", "5:17",
       "cluster.nodes = 4\nmodel.kv_heads = 2\n[parallel]\ncontext_inner = 4\ncontext = 4", "to 1 or 2\n"},
      {"uneven-split", "3:32", "cluster.nodes = 4\nparallel.optimizer_instances = 3", "to 1, 2 or 4\n"},
      {"uneven-split", "3:13", "[train.ramp_up]\nincrement = 7\nstart = 8\nsamples = 100",
       "from a batch of 8 to 48"},
      {"odd-head-size", "2:19", "model.head_size = 15", "to 14 or 16"},
      {"gpu-count", "2:21", "parallel.pipeline = 4\ncluster = {nodes = 3, gpus_per_node = 2}",
       "`cluster.nodes` to 2 or 4"},
      {"gpu-count", "2:19", "parallel.tensor = 2", "the cluster has 1"},
      {"batch-size", "2:17", "cluster.nodes = 5", "`train.global_batch` to 45 or 50"},
      {"batch-size", "4:13", "cluster.nodes = 8\n[train.ramp_up]\nincrement = 4\nstart = 8\nsamples = 100",
       "the ramp-up's batch of 12"},
      {"micro-batch-count", "2:22",
       "train.global_batch = 6\ncluster.nodes = 4\nparallel = {pipeline = 4, virtual_stages = 2}",
       "`train.global_batch` to 4 or 8"},
      {"micro-batch-count", "5:13",
       "cluster.nodes = 4\nparallel = {pipeline = 4, virtual_stages = 2}\n[train.ramp_up]\nincrement = "
       "2\nstart = 4\n"
       "samples = 999",
       "the ramp-up's batch of 6"},
      {"needs-setting", "2:27", "parallel.virtual_stages = 2", "raise `parallel.pipeline`"},
      {"needs-setting", "2:21", "parallel.schedule = 'interleaved'", "raise `parallel.virtual_stages`"},
      {"needs-setting", "4:12",
       "cluster.nodes = 2\n[parallel]\nschedule = 'zero-bubble'\npipeline = 2\nvirtual_stages = 2",
       "only the interleaved and ZB-V schedules"},
      {"needs-setting", "4:18",
       "cluster.gpus_per_node = 2\n[parallel]\ntensor_overlap = true\ntensor = 2\nsequence = false",
       "needs sequence parallelism"},
      {"needs-setting", "4:23",
       "cluster.nodes = 2\n[parallel]\noptimizer_instances = 2\ndistributed_optimizer = false",
       "need the distributed optimizer"},
      {"needs-setting", "4:8", "cluster.nodes = 2\n[parallel]\nfsdp = true\ndistributed_optimizer = false",
       "FSDP needs the distributed optimizer"},
      {"stage-layers", "3:21", "cluster.nodes = 12\nparallel.pipeline = 12", "the model has 8"},
      {"stage-layers", "4:16", "cluster.nodes = 3\n[parallel]\nstage_layers = [4, 4]\npipeline = 3",
       "lists 2"},
      {"stage-layers", "4:16", "cluster.nodes = 3\n[parallel]\nstage_layers = [3, 3, 3]\npipeline = 3",
       "adds up to 9"},
      {"stage-layers", "4:16", "cluster.nodes = 3\n[parallel]\nstage_layers = [4, 0, 4]\npipeline = 3",
       "only the first"},
  };
}

std::vector<Case> LimitCases() {
  return {
      {"out-of-order", "2:20", "optimizer.min_lr = 1", "above `optimizer.lr`"},
      {"out-of-order", "3:19", "[optimizer]\nwarmup_start_lr = 1\nwarmup_steps = 5", "above `optimizer.lr`"},
      {"out-of-order", "2:32", "optimizer.loss_scale.initial = 0.5\ntrain.precision = 'fp16'",
       "loss_scale.minimum"},
      {"out-of-order", "3:17", "[model]\nmax_positions = 32\nposition = 'learned'", "at least 48"},
      {"out-of-order", "3:24", "[model.rope_scaling]\nlow_frequency_factor = 4\nfactor = 8", "must be above"},
      {"out-of-order", "3:9", "[train.ramp_up]\nstart = 64\nincrement = 8\nsamples = 100", "start below"},
      {"out-of-order", "4:21",
       "cluster.nodes = 4\n[parallel]\nmicro_batch_group = 2\npipeline = 4\nvirtual_stages = 2",
       "at least 4"},
      {"out-of-order", "4:12", "cluster.nodes = 2\n[parallel.nccl.dp]\nmin_ctas = 8\nmax_ctas = 4",
       "above `max_ctas`"},
      {"schedule-length", "2:26", "optimizer.warmup_steps = 100", "100 steps of the schedule's 100"},
      {"schedule-length", "3:19", "[optimizer]\nwsd_decay_steps = 101\nschedule = 'wsd'", "final decay"},
      {"run-too-short", "2:16", "train.tokens = 1000", "at least 2304"},
      {"bad-split", "2:14", "data.split = [0, 1]", "nothing to train on"},
      {"bad-split", "2:14", "data.split = [1, 1, 1, 1]", "4 parts"},
      {"bad-blend", "3:11", "[data]\nweights = [1, 2]\npaths = ['a']", "one weight for each path"},
      {"bad-blend", "2:14", "data.paths = '0.3 a 0.7 b'", "`data.weights`"},
      {"too-large", "3:10", "[model]\nhidden = 786432\nlayers = 10000", "parameters"},
      {"too-large", "3:15", "[train]\nmicro_batch = 65536\nglobal_batch = 65536\n[model]\nseq_length = 1e6",
       "tokens"},
      {"too-large", "2:21", "train.micro_batch = 48\nmodel.seq_length = 16777216", "805306368 tokens"},
      {"too-large", "2:22", "train.global_batch = 1048577", "not 1,048,577 x 1"},
      {"too-large", "2:22", "train.global_batch = 524289\nparallel.pipeline = 2\ncluster.nodes = 2",
       "not 524,289 x 2"},
      {"too-large", "3:11", "[train]\nsamples = 1e15\n[model]\nseq_length = 1e6", "tokens"},
      {"too-large", "2:20", "cluster = {nodes = 1e6, gpus_per_node = 8}", "GPUs"},
      {"no-effect", "2:19", "model.rope_base = 5e5\nmodel.position = 'learned'", "warning"},
      {"no-effect", "2:31", "optimizer.loss_scale.window = 5", "needs fp16"},
      {"no-effect", "2:21", "parallel.sequence = true", "`parallel.tensor` above 1"},
      {"small-segments", "2:17", "cluster.nodes = 5\ncluster.nvlink_nodes = 4\ntrain.global_batch = 20",
       "segments of 1"},
      {"tensor-across-nodes", "2:19", "parallel.tensor = 4\ncluster = {nodes = 2, gpus_per_node = 2}",
       "warning"},
  };
}

std::vector<Case> CaptureCases() {
  return {
      {"bad-capture", "2:17", "capture.hooks = ['hiden-states']", "did you mean \"hidden-states\"?"},
      {"bad-capture", "2:17", "capture.hooks = 'none, token-loss'", "cannot stand beside"},
      {"bad-capture", "2:17", "capture.hooks = ['moe-packed-weighted-output']", "token dispatcher"},
      {"bad-capture", "2:17", "capture.hooks = ['router-summary']", "the model is dense"},
      {"bad-capture", "2:15", "capture.dir = 'rows'", "it has no hooks"},
      {"bad-capture", "2:18", "capture.layers = [0, 8]", "the layers are 0 to 7"},
      {"bad-capture", "2:24", "capture.layer_stride = 2\nmodel.moe = {experts = 4, every = 2}",
       "no captured layer has them"},
      {"bad-capture", "3:14", "[capture]\ntop_logits = 11\nhooks = 'vocab-logits-topk'\n[model]\nvocab = 10",
       "to 10 or less"},
      {"bad-capture", "2:23", "capture.valid_hooks = ['q-weights']\ntrain.eval_steps = 1",
       "only training steps"},
      {"bad-capture", "2:19", "job.environment = ['DMI_DB_PASSWORD=x']", "password in the plan"},
      {"bad-text", "2:19", "capture.db_host = 'http://db:8123'", "without a port or a user"},
  };
}

std::vector<Case> ExpertCases() {
  return {
      {"missing-key", "3:9", "[model.moe]\ntop_k = 2\nz_loss = 0.1",
       "`model.moe.experts` or `model.moe.experts_per_rank`"},
      {"missing-key", "2:19", "parallel.expert = 2\ncluster.nodes = 2",
       "`parallel.expert` = 2 needs `model.moe.experts`"},
      {"needs-setting", "2:19", "parallel.expert = 2\nmodel.moe.experts = 0", "need a model with experts"},
      {"conflicting-keys", "4:1", "[model.moe]\nexperts = 8\nexperts_per_rank = 2\ntop_k = 4",
       "both set the number of experts"},
      {"unknown-key", "3:1", "[model.moe]\nnum_local_experts = 8", "did you mean `model.moe.experts`?"},
      {"unknown-key", "3:1", "[model]\nmoe_router_topk = 2", "did you mean `model.moe.top_k`?"},
      {"unknown-key", "3:1", "[model.moe]\nmoe_grouped_gemm = true", "remove the key"},
      {"unknown-table", "2:2", "[moe]\nexperts = 8", "did you mean `[model.moe]`?"},
      {"wrong-type", "2:21", "model.moe.experts = 'many'\nparallel.expert = 2", "a whole number"},
      {"out-of-range", "2:21", "model.moe.experts = 4097", "0 to 4096"},
      {"out-of-range", "3:9", "[model.moe]\ntop_k = 17\nexperts = 32", "1 to 16"},
      {"out-of-order", "3:9", "[model.moe]\ntop_k = 5\nexperts = 4", "`model.moe.top_k` to at most 4"},
      {"out-of-order", "2:30", "model.moe.experts_per_rank = 1", "to 2 experts when a layer has 1"},
      {"out-of-order", "3:9", "[model.moe]\nevery = 9\nexperts = 4", "none of the 8 layers"},
      {"uneven-split", "2:19", "parallel.expert = 4\nmodel.moe.experts = 6\ncluster.nodes = 4",
       "`parallel.expert` to 1 or 2\n  help: set `model.moe.experts` to 4 or 8"},
      {"uneven-split", "2:26", "parallel.expert_tensor = 5\nmodel.moe.experts = 4\ncluster.nodes = 4",
       "`parallel.expert_tensor` to 1, 2 or 4\n"},
      {"uneven-split", "2:19",
       "parallel.tensor = 4\nmodel.moe = {experts = 4, every = 2, dense_ffn_hidden = "
       "250}\ncluster.gpus_per_node = 4",
       "`parallel.tensor` to 1 or 2\n"},
      {"uneven-split", "2:32",
       "parallel.optimizer_instances = 4\nparallel.expert = 4\nmodel.moe.experts = 4\ncluster.nodes = 8",
       "`parallel.optimizer_instances` to 1 or 2\n"},
      {"gpu-count", "2:19",
       "parallel.expert = 8\nmodel.moe.experts = 8\ncluster = {nodes = 3, gpus_per_node = 4}",
       "`parallel.expert` to 1, 2 or 4\n  help: set `cluster.nodes` to 2 or 4"},
      {"gpu-count", "2:19", "parallel.tensor = 2\nmodel.moe.experts = 8", "tensor 2 x context 1"},
      {"needs-setting", "2:21",
       "parallel.sequence = false\nparallel.tensor = 2\nmodel.moe.experts = 4\ncluster.gpus_per_node = 2",
       "experts need sequence parallelism"},
      {"needs-setting", "2:19",
       "parallel.tensor = 2\nmodel.bias = true\nmodel.moe.experts = 4\ncluster.gpus_per_node = 2",
       "set `parallel.expert_tensor` to 1"},
      {"too-large", "2:30", "model.moe.experts_per_rank = 1024\ncluster.nodes = 8",
       "`parallel.expert` to 1, 2 or 4\n"},
      {"too-large", "2:21",
       "train.micro_batch = 12\nmodel.seq_length = 16777216\nmodel.moe = {experts_per_rank = 4, top_k = "
       "4}\ncluster.nodes = 4",
       "3221225472 rows"},
      {"too-large", "2:21", "model.moe.experts = 4096\nmodel.ffn_hidden = 262144",
       "2147483648 rows of weights"},
      {"too-large", "2:21", "model.moe.experts = 4096\nmodel.ffn_hidden = 131072\nmodel.layers = 10000",
       "parameters"},
      {"too-large", "2:21", "model.moe.experts = 4096\nmodel.layers = 65", "4,096 in each of 65 layers"},
      {"slow-experts", "2:20", "model.ffn_hidden = 52\nmodel.moe.experts = 4\ntrain.precision = 'bf16'",
       "warning"},
      {"untrained-router", "3:9", "[model.moe]\ntop_k = 1\nexperts = 4", "warning"},
      {"no-effect", "3:20", "[model.moe]\ndense_ffn_hidden = 64\nexperts = 4", "`every` above 1"},
      {"no-effect", "2:26", "parallel.expert_tensor = 2", "it needs experts"},
      {"no-effect", "2:29", "parallel.nccl.ep.max_ctas = 8\nmodel.moe.experts = 4", "`parallel.expert` or"},
  };
}

// These are whole files.
std::vector<Case> FileCases() {
  return {
      {"unknown-preset", "1:11", "extends = 'lama2-7b'", "did you mean `llama2-7b`?"},
      {"unknown-preset", "1:11", "extends = 'rnu.toml'", "did you mean `run.toml`?"},
      {"extends-cycle", "1:11", "extends = 'case.toml'", "case.toml -> case.toml"},
      {"wrong-type", "1:11", "extends = ['demo', 'run.toml']", "one preset or file"},
      {"unknown-key", "1:1", "extend = 'demo'", "did you mean `extends`?"},
      {"unknown-key", "2:1", "[train]\nextends = 'demo'", "above its first table"},
  };
}

class DiagnosticsTest : public ConfigTest {
 protected:
  static void Check(const std::vector<Case>& cases, const std::string& first_line) {
    for (const Case& one : cases) {
      Write("case.toml", first_line + one.text + "\n");
      const Diagnostics diagnostics = Diagnose({}, "case.toml");
      SCOPED_TRACE(one.text + ("\n" + RenderAll(diagnostics)));
      EXPECT_THAT(Summary(diagnostics), ElementsAre(fmt::format("case.toml:{} {}", one.place, one.code)));
      EXPECT_THAT(RenderAll(diagnostics), HasSubstr(one.says));
    }
  }

  static Strings Summary(const Diagnostics& diagnostics) {
    Strings summary;
    for (const Diagnostic& one : diagnostics) summary.push_back(FormatPlace(one.location) + ' ' + one.code);
    return summary;
  }
};

TEST_F(DiagnosticsTest, FaultsInOneValue) { Check(ValueCases(), "extends = 'run.toml'\n"); }
TEST_F(DiagnosticsTest, FaultsBetweenKeys) { Check(RuleCases(), "extends = 'run.toml'\n"); }

TEST_F(DiagnosticsTest, FaultsOfALayout) { Check(LayoutCases(), "extends = 'run.toml'\n"); }
TEST_F(DiagnosticsTest, LimitsAndWarnings) { Check(LimitCases(), "extends = 'run.toml'\n"); }
TEST_F(DiagnosticsTest, FaultsOfCaptures) { Check(CaptureCases(), "extends = 'run.toml'\n"); }
TEST_F(DiagnosticsTest, FaultsOfExperts) { Check(ExpertCases(), "extends = 'run.toml'\n"); }
TEST_F(DiagnosticsTest, FaultsInExtends) { Check(FileCases(), ""); }

TEST_F(DiagnosticsTest, FaultsOutsideTheConfig) {
  EXPECT_THAT(Summary(Diagnose({"train.steps"})), ElementsAre("--set bad-override"));
  EXPECT_THAT(Summary(Diagnose({}, "absent.toml")), ElementsAre("absent.toml unknown-preset"));
  Write("plan.pb", std::string("\n\5mplan\0\0\0", 10));
  EXPECT_THAT(Summary(Diagnose({}, "plan.pb")), ElementsAre("plan.pb unreadable-file"));
  Write("site.toml", "[cluster]\ngpus_per_node = 2\n[train]\nseed = 1\n");
  EXPECT_THAT(Summary(Diagnose({"cluster.profile=site.toml"})), ElementsAre("site.toml:4:8 not-in-profile"));
  Write("a.toml", "extends = 'sub/b.toml'\n");
  Write("sub/b.toml", "extends = '../a.toml'\n");
  EXPECT_THAT(Summary(Diagnose({}, "a.toml")), ElementsAre("sub/b.toml:1:11 extends-cycle"));
}

TEST_F(DiagnosticsTest, TheManualListsExactlyTheTestedCodes) {
  std::set<std::string> tested = {"bad-override", "not-in-profile"};
  for (const std::vector<Case>& cases :
       {ValueCases(), RuleCases(), LayoutCases(), LimitCases(), CaptureCases(), ExpertCases(), FileCases()}) {
    for (const Case& one : cases) tested.insert(one.code);
  }
  const std::string page = ReadFile(root() / "docs/config.md");
  const size_t start = page.find("| Code |");
  std::set<std::string> listed;
  for (const std::string& row : Words(page.substr(start, page.find("\n\n", start) - start), "\n")) {
    if (row.starts_with("| `")) listed.emplace(Split(row, "`")[1]);
  }
  EXPECT_EQ(listed, tested);
}

TEST_F(DiagnosticsTest, ReadsAsACompilersError) {
  Write("big.toml",
        "extends = 'run.toml'\nmodel.kv_heads = 4\ncluster.gpus_per_node = 12\n[parallel]\n\ttensor = 3\n");
  EXPECT_EQ(RenderAll(Diagnose({}, "big.toml")),
            "big.toml:5:11: error: 4 key/value heads do not split across 3 tensor ranks [uneven-split]\n"
            "    5 | \ttensor = 3\n"
            "      | \t         ^\n"
            "  note: one of the two numbers must divide the other\n"
            "  note: `model.kv_heads` is set to 4 at big.toml:2:18\n"
            "  help: set `parallel.tensor` to 1, 2 or 4\n");
}

TEST_F(DiagnosticsTest, AnOverrideIsBlamedBeforeTheFile) {
  EXPECT_THAT(
      RenderAll(Diagnose({"model.heads=7"})),
      testing::StartsWith("--set: error: a hidden size of 192 does not split into 7 heads [uneven-split]\n"
                          "      | model.heads=7\n"
                          "      |             ^\n"
                          "  note: `model.hidden` is set to 192 at run.toml:3:10\n"));
}

TEST_F(DiagnosticsTest, ReportsEveryIndependentFaultAndNoOther) {
  Write("run.toml", R"([model]
num_layers = 4
hidden = 100
heads = 8
ffn_hidden = -1
vocab = many
[trian]
steps = 10 000
global_batch = 7
micro_batch = 2
[optimizer]
warmup_steps = 50
)");
  EXPECT_THAT(Summary(Diagnose()),
              ElementsAre("run.toml:1:2 missing-key", "run.toml:2:1 unknown-key", "run.toml:4:9 uneven-split",
                          "run.toml:5:14 out-of-range", "run.toml:6:9 syntax", "run.toml:7:2 unknown-table",
                          "run.toml:8:9 syntax", "run.toml:9:16 batch-size"));
}

TEST_F(DiagnosticsTest, AnEmptyFileLacksTheEightRequiredKeys) {
  Write("run.toml", "");
  EXPECT_EQ(Summary(Diagnose()), Strings(8, "run.toml missing-key"));
}

TEST_F(DiagnosticsTest, AnIdleKeyFromAPresetIsNotTheUsersFault) {
  EXPECT_THAT(Summary(Diagnose({"model.position=learned"}, "llama3-8b")), ElementsAre());
}

TEST_F(DiagnosticsTest, ALongLineIsShownAroundTheFault) {
  std::string weights;
  for (int i = 0; i < 1000; ++i) weights += "1, ";
  const std::string text = RenderAll(Diagnose({"data.weights=[" + weights + "-1]"}));
  EXPECT_THAT(text, HasSubstr("not -1"));
  EXPECT_LT(text.size(), 400);
}

// Diagnose checks that a config is either loaded or has an error.
TEST_F(DiagnosticsTest, DamagedFilesGetAPlacedErrorOrLoad) {
  const Strings pieces = {"[", "]", "\"", "'",  "=",  ".", "\n", "{", "}",    ",",
                          "#", "-", "0",  "e9", "\\", " ", "é",  "“", "\xFF", R"(""")"};
  std::mt19937 random(1);
  for (int round = 0; round < 500; ++round) {
    std::string text = kMinimalConfig;
    for (int edit = 0; edit < 3; ++edit) {
      const size_t at = random() % text.size();
      const size_t removed = random() % 3;
      text.replace(at, removed, pieces[random() % pieces.size()]);
    }
    Write("run.toml", text);
    for (const Diagnostic& one : Diagnose()) {
      EXPECT_THAT(Render(one), testing::StartsWith("run.toml:")) << text;
      EXPECT_TRUE(one.location.line > 0 || one.code == "missing-key") << text;
    }
  }
}

TEST_F(DiagnosticsTest, ExtremeValuesAreRefusedOrGiveAConsistentRun) {
  const KeyTable table;
  std::vector<const Key*> numeric;
  for (const Key& key : table.keys()) {
    if (key.type == KeyType::kInteger) numeric.push_back(&key);
  }
  std::mt19937 random(2);
  int accepted = 0;
  for (int round = 0; round < 1000; ++round) {
    Strings overrides = round % 3 == 0 ? Strings{"model.moe.experts_per_rank=2"} : Strings{};
    for (int i = 0; i < 3; ++i) {
      const Key& key = *numeric[random() % numeric.size()];
      const std::vector<double> values = {key.range.low, key.range.high, 2, 12, -1};
      overrides.push_back(fmt::format("{}={}", key.name, values[random() % values.size()]));
    }
    if (Refuses(overrides)) continue;
    ++accepted;
    const Config config = Load(overrides);
    const pb::BatchPhase& phase = config.settings.training().phases(0);
    EXPECT_EQ(phase.samples() % (config.spec.train.micro_batch * config.spec.parallel.data), 0);
    EXPECT_GE(config.settings.data().requested_samples(0) / phase.samples(), phase.steps());
  }
  EXPECT_GT(accepted, 50);
}

}  // namespace
}  // namespace mplan
