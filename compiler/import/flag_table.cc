#include "compiler/import/flag_table.h"

#include <fmt/core.h>

#include <algorithm>

#include "compiler/config/text.h"
#include "compiler/import/idle_flags.h"
#include "compiler/import/report.h"
#include "compiler/import/restatements.h"

namespace mplan::importer {
namespace {

using Text = std::string_view;
using Verdict = FlagRow::Verdict;

constexpr FlagRow Copy(Text flags, Text key, Text fallback = "") {
  return {.verdict = Verdict::kCopied, .flags = flags, .key = key, .fallback = fallback};
}
constexpr FlagRow Switch(Text flags, Text key, Text value, Text fallback = "") {
  return {.verdict = Verdict::kCopied, .flags = flags, .key = key, .value = value, .fallback = fallback};
}
constexpr FlagRow Derive(Text flags, Text key, Text remark) {
  return {.verdict = Verdict::kDerived, .flags = flags, .key = key, .remark = remark};
}
constexpr FlagRow Harmless(Text flags, Text remark) {
  return {.verdict = Verdict::kHarmless, .flags = flags, .remark = remark};
}
constexpr FlagRow Unsupported(Text flags, Text feature) {
  return {.verdict = Verdict::kUnsupported, .flags = flags, .remark = feature};
}
constexpr FlagRow Remarked(FlagRow row, Text remark) {
  row.remark = remark;
  return row;
}
constexpr FlagRow ForExperts(FlagRow row) {
  row.is_for_experts = true;
  return row;
}

// Of two rows that set one key, the later wins.
constexpr FlagRow kRows[] = {
    Copy("num-layers= encoder-num-layers=", "model.layers"),
    Copy("hidden-size=", "model.hidden"),
    Copy("num-attention-heads=", "model.heads"),
    Derive("group-query-attention num-query-groups= attention-head-type=multihead", "model.kv_heads",
           "The count needs the switch. `multiquery` is 1."),
    Copy("num-key-value-heads=", "model.kv_heads"),
    Copy("kv-channels=", "model.head_size"),
    Derive("ffn-hidden-size=", "model.ffn_hidden",
           "Default: 4 x hidden; with SwiGLU 8/3 x hidden, rounded down to 64."),
    Derive("vocab-size= tokenizer-type= tokenizer-model= vocab-file= merge-file= tokenizer-file= "
           "tokenizer-name-or-path=",
           "model.vocab", "See [Vocabulary](#vocabulary)."),
    Copy("seq-length= encoder-seq-length=", "model.seq_length"),
    Copy("normalization=", "model.norm", "layernorm"),
    Copy("norm-epsilon= layernorm-epsilon=1e-5", "model.norm_epsilon"),
    Derive("swiglu openai-gelu no-bias-gelu-fusion use-te-activation-func", "model.activation",
           "Megatron's fused GELU is `gelu_tanh`, like OpenAI's and Transformer Engine's. Without that "
           "fusion, or without biases, it is the exact `gelu`."),
    Derive("quick-geglu glu-linear-offset=0 activation-func-clamp-value=", "model.activation",
           "Only gpt-oss's, with the offset 1 and the limit 7: `clamped_swiglu`."),
    Derive("apply-layernorm-1p", "model.zero_centered_norm",
           "With `--attention-output-gate`, as in Qwen3-Next. Other models keep plain gains, which changes "
           "only rounding."),
    Switch("disable-bias-linear", "model.bias", "false", "true"),
    Switch("add-qkv-bias", "model.qkv_bias", "true"),
    Switch("qk-layernorm", "model.qk_norm", "true"),
    Derive("window-size= window-attn-skip-freq=", "model.window",
           "And `layer_types`. The window is one more than the earlier tokens."),
    Derive("softmax-type=vanilla", "model.attention_sinks", "For `learnable`."),
    Switch("attention-output-gate", "model.attention_gate", "true"),
    Derive("multi-latent-attention kv-lora-rank= q-lora-rank= qk-head-dim= qk-pos-emb-head-dim= v-head-dim=",
           "model.mla.kv_rank", "And the rest of `[model.mla]`. It needs `--qk-layernorm`."),
    Derive("experimental-attention-variant= linear-attention-freq= linear-num-key-heads= "
           "linear-num-value-heads= linear-key-head-dim= linear-value-head-dim= linear-conv-kernel-dim=",
           "model.layer_types", "And `[model.delta_net]`, for `gated_delta_net`."),
    Copy("mtp-num-layers=0", "model.mtp.layers"),
    Derive("mtp-loss-scaling-factor= mtp-detach-heads mtp-hsm mtp-hybrid-override-pattern= "
           "mtp-use-repeated-layer",
           "model.mtp.loss_weight",
           "Each module's loss is a mean over all tokens, and Megatron's over those with a label. The other "
           "four are refused where they would count."),
    Switch("untie-embeddings-and-output-weights", "model.tie_embeddings", "false", "true"),
    Copy("hidden-dropout=", "model.hidden_dropout", "0.1"),
    Copy("attention-dropout=", "model.attention_dropout", "0.1"),
    Copy("init-method-std=", "model.init_std", "0.02"),
    Derive("position-embedding-type=learned_absolute use-rotary-position-embeddings no-position-embedding",
           "model.position", "Default: `learned`. Only that, `rope` and `yarn` are supported."),
    Derive("max-position-embeddings=", "model.max_positions", "With learned positions."),
    Copy("rotary-base= rope-theta= rotary-position-embeddings-theta=", "model.rope_base"),
    Copy("rotary-percent=1", "model.rope_fraction"),
    Derive("use-rope-scaling rope-scaling-factor=", "model.rope_scaling.factor",
           "The factor needs the switch. Default: 8."),
    Derive("rope-type= rotary-scaling-factor= mscale= mscale-all-dim=0 "
           "yarn-original-max-position-embeddings= yarn-beta-fast= yarn-beta-slow= "
           "yarn-correction-range-round-to-int no-yarn-correction-range-round-to-int",
           "model.rope_scaling.kind", "`yarn` and its keys, with MLA or with positions of that type."),
    Derive("rotary-seq-len-interpolation-factor=1", "model.rope_scaling.kind", "`linear`, with that factor."),
    Derive("no-rope-freq=0", "model.rope_layers", ""),
    Derive("num-experts= fmoefy", "model.moe.experts",
           "The router has a bias if the linear layers do. With `--fmoefy` it is `experts_per_rank`, with "
           "FastMoE's widths, activation and router, and the optimizer's state is sharded."),
    ForExperts(Copy("moe-router-topk= top-k=", "model.moe.top_k", "2")),
    ForExperts(Derive("moe-ffn-hidden-size=", "model.ffn_hidden", "")),
    ForExperts(Derive("moe-layer-freq=1", "model.moe.dense_layers",
                      "A number or a list. Those layers are `--ffn-hidden-size` wide.")),
    ForExperts(Copy("moe-shared-expert-intermediate-size=", "model.moe.shared_ffn_hidden")),
    ForExperts(Derive("moe-shared-expert-gate", "model.moe.shared_gate", "")),
    ForExperts(Derive("moe-router-score-function=softmax", "model.moe.scoring", "Or `sigmoid`.")),
    ForExperts(Copy("moe-router-topk-scaling-factor=1", "model.moe.route_scale")),
    ForExperts(Derive("moe-router-num-groups= moe-router-group-topk=", "model.moe.groups",
                      "And `top_groups`, where Megatron too ranks a group by its best two experts.")),
    ForExperts(Switch("moe-router-enable-expert-bias", "model.moe.balancing_bias", "true")),
    ForExperts(Derive("moe-router-bias-update-rate=", "model.moe.bias_update_rate", "")),
    ForExperts(Switch("moe-router-pre-softmax", "model.moe.softmax", "before")),
    ForExperts(
        Derive("moe-aux-loss-coeff*0 moe-router-load-balancing-type*aux_loss", "model.moe.balance_loss",
               "Times the layers with experts / `top_k`, and taken for each sequence. The type may also be "
               "`seq_aux_loss` or `none`. Of several losses, only one may have a weight.")),
    ForExperts(Derive("moe-z-loss-coeff=0", "model.moe.z_loss", "Times the layers with experts.")),

    Copy("tensor-model-parallel-size= model-parallel-size=", "parallel.tensor"),
    Switch("sequence-parallel", "parallel.sequence", "true", "false"),
    Switch("tp-comm-overlap", "parallel.tensor_overlap", "true"),
    Copy("pipeline-model-parallel-size=", "parallel.pipeline"),
    Copy("num-virtual-stages-per-pipeline-rank=", "parallel.virtual_stages"),
    Derive("num-layers-per-virtual-pipeline-stage=", "parallel.virtual_stages",
           "A rank's layers divided by it."),
    Derive("account-for-embedding-in-pipeline-split account-for-loss-in-pipeline-split "
           "decoder-first-pipeline-num-layers= decoder-last-pipeline-num-layers=",
           "parallel.stage_layers", "If they do not fit the pipeline, the stages are balanced."),
    Copy("microbatch-group-size-per-virtual-pipeline-stage=", "parallel.micro_batch_group"),
    Copy("context-parallel-size=1 ds-sequence-parallel-size=1", "parallel.context"),
    Derive("hierarchical-context-parallel-sizes*", "parallel.context_inner", "The first size."),
    Switch("use-tp-pp-dp-mapping", "parallel.order", "tp-cp-ep-pp-dp"),
    ForExperts(Copy("expert-model-parallel-size=1", "parallel.expert")),
    ForExperts(Copy("expert-tensor-parallel-size=", "parallel.expert_tensor")),
    Switch("use-distributed-optimizer use-torch-fsdp2 use-megatron-fsdp zero-stage=0",
           "parallel.distributed_optimizer", "true", "false"),
    Derive("data-parallel-sharding-strategy=", "parallel.fsdp",
           "On with `--use-torch-fsdp2`, with `--zero-stage` 2 or 3, and with `--use-megatron-fsdp` unless "
           "this flag leaves the gradients whole."),
    Copy("num-distributed-optimizer-instances=1", "parallel.optimizer_instances"),
    Copy("ddp-bucket-size=", "parallel.bucket_elements"),
    Switch("optimizer-cpu-offload", "optimizer.offload", "true"),
    Derive("distributed-timeout-minutes=10", "parallel.timeout_seconds", "Times 60."),

    Copy("train-iters=", "train.steps"),
    Copy("train-samples=", "train.samples"),
    Derive("train-tokens=", "train.tokens", "Beside another length, the shorter one counts."),
    Copy("micro-batch-size=", "train.micro_batch"),
    Copy("global-batch-size=", "train.global_batch"),
    Switch("decrease-batch-size-if-needed", "train.round_batch_down", "true"),
    Derive("rampup-batch-size*", "train.ramp_up", "Megatron-LM of 2026 ignores it."),
    Derive("step-batch-size-schedule*", "train.global_batch",
           "Each later batch becomes a `[[phase]]`. Needs `--train-samples`."),
    Switch("fp16", "train.precision", "fp16", "fp32"),
    Switch("bf16", "train.precision", "bf16", "fp32"),
    Derive("fp8-format= fp8-hybrid fp8-e4m3", "train.precision",
           "Sets `fp8`, with a note if the script's format or its 16-bit type is another."),
    Derive("fp8-recipe=delayed", "train.fp8_recipe",
           "`blockwise` is taken over. Any other becomes `delayed`, with a note."),
    Derive("fp8-margin=0 fp8-interval=1 fp8-amax-history-len= fp8-amax-compute-algo= "
           "no-fp8-wgrad fp8-dot-product-attention fp8-multi-head-attention fp8-output-proj "
           "first-last-layers-bf16",
           "train.precision",
           "The recipes here are fixed, and a note names the flags that they do not follow."),
    Copy("recompute-granularity=", "train.recompute"),
    Switch("recompute-activations", "train.recompute", "selective"),
    Switch("checkpoint-activations activations-checkpoint-method=", "train.recompute", "full"),
    Derive("iterations-to-skip*", "train.skip_steps", "Both count from 1."),
    Copy("seed=", "train.seed", "1234"),
    Switch("deterministic-mode", "train.deterministic", "true"),
    Derive("eval-iters=", "train.eval_steps", "Default: `100`. Below 0 it is 0."),
    Derive("eval-interval=", "train.eval_interval", "Default: `1000`."),

    Copy("lr=", "optimizer.lr"),
    Copy("min-lr=", "optimizer.min_lr", "0"),
    Copy("lr-decay-style=", "optimizer.schedule", "linear"),
    Copy("lr-warmup-iters=0", "optimizer.warmup_steps"),
    Copy("lr-warmup-samples=0", "optimizer.warmup_samples"),
    Copy("lr-warmup-fraction=", "optimizer.warmup_fraction"),
    Derive("lr-warmup-tokens=", "optimizer.warmup_samples", "Divided by the sequence length."),
    Copy("lr-warmup-init=0", "optimizer.warmup_start_lr"),
    Copy("lr-decay-iters=", "optimizer.decay_steps"),
    Copy("lr-decay-samples=", "optimizer.decay_samples"),
    Derive("lr-decay-tokens=", "optimizer.decay_samples", "Divided by the sequence length."),
    Copy("lr-wsd-decay-iters=", "optimizer.wsd_decay_steps"),
    Copy("lr-wsd-decay-samples=", "optimizer.wsd_decay_samples"),
    Copy("lr-wsd-decay-style=exponential", "optimizer.wsd_decay_style"),
    Derive("decoupled-lr= decoupled-min-lr=", "optimizer.lr_factors",
           "The ratio to `--lr`, for the embedding and the output layer. A minimum in another ratio gets a "
           "warning."),
    Derive("optimizer=adam", "optimizer.kind", "`adam`, `muon` or `dist_muon`."),
    Derive(
        "muon-momentum= muon-nesterov muon-coefficient-type= muon-num-ns-steps= muon-scale-mode= "
        "muon-extra-scale-factor= muon-no-split-qkv muon-tp-mode=duplicated|distributed "
        "muon-scalar-optimizer=adam",
        "optimizer.muon",
        "Megatron's defaults are written out: a momentum of 0.9 without Nesterov, `quintic`, `spectral`, and "
        "gate and up as one matrix. `blockwise` is refused with tensor parallelism, and so is `lion`."),
    Derive("qk-clip qk-clip-threshold= qk-clip-alpha=", "optimizer.qk_clip",
           "The threshold, by default 100. Queries and keys shrink alike, so an alpha other than 0.5 is "
           "refused."),
    Copy("adam-beta1=", "optimizer.beta1", "0.9"),
    Copy("adam-beta2=", "optimizer.beta2", "0.999"),
    Copy("adam-eps=", "optimizer.epsilon"),
    Copy("weight-decay=", "optimizer.weight_decay", "0.01"),
    Copy("clip-grad=", "optimizer.clip", "1"),
    Derive("grad-reduce-in-bf16 main-grads-dtype=fp32", "optimizer.gradient_precision",
           "`bf16` if one of them asks for it, in a bf16 run."),
    Derive("exp-avg-dtype=fp32 exp-avg-sq-dtype=fp32", "optimizer.state_precision",
           "`bf16` if both ask for it, in a bf16 run. Otherwise fp32."),
    Copy("initial-loss-scale=4294967296", "optimizer.loss_scale.initial"),
    Copy("min-loss-scale=1", "optimizer.loss_scale.minimum"),
    Copy("loss-scale-window=1000", "optimizer.loss_scale.window"),
    Copy("hysteresis=2", "optimizer.loss_scale.hysteresis"),
    Derive("loss-scale=0", "optimizer.loss_scale.fixed", "It replaces the four above."),

    Derive("data-path* train-data-path* mock-data", "data.paths",
           "And `data.weights`. `--mock-data` sets `data.synthetic` instead."),
    Derive("split=", "data.split", "Default: 969, 30, 1. With `--train-data-path`, all is for training."),
    Derive("dataloader-type=single no-data-sharding", "data.order",
           "`cyclic` is the same in every layout, as with `--no-data-sharding`."),
    Switch("reset-position-ids", "data.documents.reset_positions", "true"),
    Switch("reset-attention-mask", "data.documents.reset_attention", "true"),
    Remarked(Switch("eod-mask-loss", "data.documents.mask_end_loss", "true"),
             "The loss is the mean over the global batch's counted tokens. Megatron's is that only with "
             "`--calculate-per-token-loss`, so without it there is a note."),
    Derive("null-tokenizer-eod-id=", "data.documents.end_token", ""),
    Derive("save= load= finetune no-load-optim pretrained-checkpoint=", "checkpoint.dir",
           "See [Checkpoints](#checkpoints)."),
    Copy("save-interval= persistent-save-interval=", "checkpoint.interval"),
    Copy("log-interval=", "log.interval", "100"),
    Derive("tensorboard-dir=", "log.tensorboard_dir", ""),
    Derive("dmi-enable?", "capture.enabled", "See [Capture](#capture)."),
    Copy("dmi-hook-selection=", "capture.hooks"),
    Derive("dmi-train-hook-selection=", "capture.hooks",
           "In place of `--dmi-hook-selection`, for training alone."),
    Derive("dmi-valid-hook-selection=", "capture.valid_hooks", ""),
    Derive("dmi-test-hook-selection=", "capture.test_hooks", ""),
    Copy("dmi-vocab-logits-top-k=", "capture.top_logits"),
    Copy("dmi-layer-stride=1", "capture.layer_stride"),
    Derive("dmi-layer-indices*", "capture.layers",
           "`-1` is no layer, so the hooks inside layers are left out."),
    Derive("dmi-model-id=", "capture.model_id", ""),
    Derive("capture-dir=", "capture.dir", ""),
    Derive("dmi-db-host=", "capture.db_host", ""),
    Derive("dmi-db-port=", "capture.db_port", ""),
    Derive("dmi-db-database=", "capture.db_database", ""),
    Derive("dmi-clickhouse-table=", "capture.db_table", ""),
    Derive("dmi-db-user=", "capture.db_user", ""),
    Derive("dmi-db-secure?", "capture.db_secure", ""),
    Derive("dmi-db-ca-file=", "capture.db_ca_file", ""),
    Derive("dmi-spool-dir=", "capture.spool_dir", ""),

    Harmless("abort-on-unmet-fused-kernel-constraints attention-backend= cross-entropy-fusion-impl= "
             "cross-entropy-loss-fusion cuda-graph-impl= cuda-graph-modules* cuda-graph-scope* "
             "disable-jit-fuser enable-cuda-graph enable-experimental export-force-local-attention "
             "external-cuda-graph flash-attention-version= fused-residual-rmsnorm moe-grouped-gemm "
             "moe-permute-fusion moe-router-fusion no-bias-dropout-fusion no-bias-swiglu-fusion "
             "no-gradient-accumulation-fusion no-masked-softmax-fusion no-persist-layer-norm no-rope-fusion "
             "qknorm-impl= te-rng-tracker transformer-impl= use-flash-attn use-flash-attn-triton "
             "use-flash-attn-v2 use-legacy-models use-mcore-models use-transformer-engine-op-fuser",
             "It picks kernels."),
    Harmless("accumulate-allreduce-grads-in-fp32 apply-query-key-layer-scaling "
             "attention-softmax-in-fp32 disable-bf16-reduced-precision-matmul "
             "fp16-lm-cross-entropy fp32-allreduce main-params-dtype= megatron-fsdp-grad-comm-dtype= "
             "megatron-fsdp-main-grads-dtype= megatron-fsdp-main-params-dtype= moe-router-dtype= "
             "no-query-key-layer-scaling use-precision-aware-optimizer",
             "It changes only rounding."),
    Harmless("calculate-per-token-loss",
             "The loss is always the mean over the global batch's counted tokens. With `--eod-mask-loss`, "
             "Megatron's differs unless it has this flag."),
    Harmless("fp8-param-gather reuse-grad-buf-for-mxfp8-param-ag",
             "The plan decides how FP8 weights are stored and sent."),
    Harmless("num-layers-at-start-in-bf16= num-layers-at-end-in-bf16=",
             "It only qualifies `--first-last-layers-bf16`."),
    Harmless("make-vocab-size-divisible-by= pad-vocab-size-to=", "Padding stays out of the softmax here."),
    Harmless(
        "cp-comm-type* create-moe-param-group ddp-average-in-collective "
        "DDP-impl= ddp-num-buckets= ddp-pad-buckets-for-high-nccl-busbw deepspeed "
        "defer-embedding-wgrad-compute delay-wgrad-compute disable-gloo-process-groups distributed-backend= "
        "fsdp-double-buffer fsdp-manual-registration local-rank= moe-enable-deepep "
        "moe-flex-dispatcher-backend= moe-shared-expert-overlap moe-token-dispatcher-type= "
        "nccl-communicator-config-path= "
        "no-align-grad-reduce no-align-param-gather no-async-tensor-model-parallel-allreduce "
        "no-overlap-p2p-communication no-pipeline-parallel no-scatter-gather-tensors-in-pipeline "
        "outer-dp-sharding-strategy= overlap-grad-reduce overlap-moe-expert-parallel-comm "
        "overlap-p2p-communication-warmup-flush overlap-param-gather "
        "overlap-param-gather-with-optimizer-step sync-tp-duplicated-parameters tp-comm-bootstrap-backend= "
        "tp-comm-overlap-cfg= use-mpi use-nccl-ub use-sharp wgrad-deferral-limit=",
        "The plan arranges the communication."),
    Harmless("pipeline-model-parallel-layout= pp-partition-method=",
             "Stages are balanced, unless `parallel.stage_layers` is set."),
    Harmless("activations-checkpoint-num-layers= checkpoint-in-cpu checkpoint-num-layers= "
             "contigious-checkpointing deepspeed-activation-checkpointing distribute-saved-activations "
             "empty-unused-memory-level= fine-grained-activation-offloading init-model-with-meta-device "
             "manual-gc manual-gc-interval= moe-layer-recompute offload-modules* "
             "optimizer-offload-fraction= overlap-cpu-optimizer-d2h-h2d partition-activations "
             "recompute-method= recompute-modules* recompute-num-layers= use-cpu-initialization",
             "The plan arranges the memory."),
    Harmless(
        "data-cache-path= mmap-warmup no-create-attention-mask-in-dataloader no-mmap-bin-files "
        "num-dataset-builder-threads= num-workers= tiktoken-pattern= trust-remote-code valid-num-workers=",
        "It tunes the data loader or the tokenizer."),
    Harmless("async-save async-strategy= auto-detect-ckpt-format ckpt-assume-constant-structure ckpt-format= "
             "ckpt-fully-parallel-load ckpt-fully-parallel-save dist-ckpt-format= "
             "dist-ckpt-optim-fully-reshardable dist-ckpt-strictness= exit-on-missing-checkpoint "
             "no-ckpt-fully-parallel-save no-load-rng no-save-optim no-save-rng override-lr-scheduler "
             "override-opt_param-scheduler save-retain-interval= use-dist-ckpt use-persistent-ckpt-worker",
             "Checkpoints have one format and hold everything, and a resumed run follows its config."),
    Harmless("exit-duration-in-mins= exit-interval= exit-signal-handler kill-switch-path= trigger-path=",
             "A run saves and stops on a signal or before its job ends, and `mrun` has `--stop-after`."),
    Harmless("check-for-large-grads check-for-spiky-loss",
             "Spikes of the loss are always reported, and `optimizer.skip_sigmas` skips large gradients."),
    Harmless("disable-straggler-on-startup log-straggler straggler-minmax-count=",
             "Stragglers are always reported."),
    Harmless("check-weight-hash-across-dp-replicas-interval= "
             "log-batch-size-to-tensorboard log-energy log-memory-to-tensorboard "
             "log-num-zeros-in-grad log-optimizer-states-to-tensorboard log-params-norm log-progress "
             "log-throughput log-timers-to-tensorboard log-validation-ppl-to-tensorboard "
             "log-world-size-to-tensorboard logging-level= memory-snapshot-path= moe-per-layer-logging "
             "no-check-for-nan-in-loss-and-grad no-log-loss-scale-to-tensorboard no-one-logger profile "
             "profile-ranks* profile-step-end= profile-step-start= record-memory-history rerun-mode= "
             "structured-logs structured-logs-dir= tensorboard-log-interval= "
             "tensorboard-queue-size= timing-log-level= timing-log-option= use-pytorch-profiler",
             "It concerns logs, checks or profiles."),
    Harmless(
        "wandb-entity= wandb-entity-name= wandb-exp-name= wandb-project= wandb-project-name= wandb-save-dir=",
        "[`mtrack`](tracking.md) sends a run to Weights & Biases, from a login node."),
    Harmless("dmi-ch-parallelism= dmi-no-recompute-hook* dmi-ring-payload-mb= dmi-ring-pinned-mb= "
             "dmi-ring-task-entries=",
             "It tunes how DMI moves tensors. Here `capture.host_gib` limits the memory for that."),
    Harmless("dmi-db-password=", "A config never holds the password. See [Capture](#capture)."),
    Harmless(
        "ademamix-alpha= ademamix-alpha-warmup= ademamix-beta3= ademamix-beta3-warmup= balance-loss-weight= "
        "disable-moe-token-dropping end-weight-decay= goldfish-h= "
        "goldfish-k= hidden-hidden-size= start-weight-decay=",
        "It does nothing without a flag that is unsupported."),

    Unsupported("dataloader-inter-document-masking",
                "the loader's own document masks; `[data.documents]` goes by the end token"),
    Unsupported("fp4-format=", "FP4 training"),
    Unsupported("rotary-interleaved", "another form of rotary positions"),
    Unsupported("qk-l2-norm", "another form of attention"),
    Unsupported("squared-relu xielu glu-activation= onnx-safe=", "another activation"),
    Unsupported(
        "apply-residual-connection-post-layernorm embed-layernorm enable-gpt-oss "
        "enable-mhc-connections heterogeneous-layers-config-path= hybrid-layer-pattern= "
        "hybrid-override-pattern= spec* vocab-extra-ids=0 "
        "decoder-num-layers= decoder-seq-length= heterogeneous-layers-config-encoded-json= is-hybrid-model",
        "another architecture"),
    Unsupported("fp32-residual-connection", "a residual stream in fp32"),
    Unsupported("data-parallel-random-init embedding-init-method-std= init-method-xavier-uniform use-mup "
                "mup-output-mult=1 no-initialization",
                "another initialisation"),
    ForExperts(Unsupported(
        "moe-expert-capacity-factor= moe-train-capacity-factor= moe-eval-capacity-factor= moe-min-capacity= "
        "moe-expert-rank-capacity-factor=",
        "capacity for each micro-batch; `model.moe.capacity_factor` counts each sequence")),
    ForExperts(Unsupported("expert-interval=1 moe-expert-parallel-size=1 moe-loss-coeff= topk=",
                           "DeepSpeed's experts")),
    ForExperts(
        Unsupported("balance-strategy=naive moe-apply-probs-on-input moe-input-jitter-eps=0 moe-latent-size= "
                    "moe-router-force-load-balancing "
                    "moe-enable-routing-replay moe-router-force-biased=",
                    "another router")),
    Unsupported("weight-decay-incr-style=constant no-weight-decay-cond-type= apply-wd-to-qk-layernorm",
                "another rule of weight decay"),
    Unsupported("fim-data fim-rate=0 goldfish-loss sft skip-train freeze-all-layers "
                "logits-load-dir= logits-save-dir= perform-rl-step",
                "another objective"),
    Unsupported("mid-level-dataset-surplus=0.005 phase-transition-iterations=", "another order of samples"),
    Unsupported("allow-ambiguous-pad-tokens null-tokenizer-pad-id=-1 hybrid-context-parallel",
                "padded or packed samples"),
    Unsupported("tokenizer-metadata= tokenizer-special-tokens*",
                "changes to the tokenizer; `model.vocab` gives its size"),
    Unsupported("eval-global-batch-size= full-validation multiple-validation-sets start-eval-at-iter=0",
                "another way to evaluate"),
    Unsupported("te-precision-config-file= moe-dispatch-fwd-dtype=bf16 moe-combine-bwd-dtype=bf16",
                "other precisions in parts of the model"),
    Unsupported("ckpt-convert-format= ckpt-step= moe-use-upcycling override-ckpt-iteration=",
                "another use of Megatron-LM's checkpoints"),
    Unsupported("error-injection-rate=0 fake-process-group fault-injector-num-ranks= fault-injector-ranks=",
                "faults or ranks that are only simulated"),
    Unsupported("data-impl=mmap|infer", "another format of dataset"),
    Unsupported("valid-data-path* test-data-path* valid-weighted-split-paths-path=",
                "a separate blend for validation; `data.validation_paths` scores each dataset by itself"),
    Unsupported("data-args-path= per-split-data-args-path= train-weighted-split-paths-path=",
                "a blend in a file; list it in `data.paths` and `data.weights`"),
    Unsupported("deepspeed_config= yaml-cfg= use-checkpoint-args use-checkpoint-opt_param-scheduler "
                "use-mp-args-from-checkpoint-args",
                "settings from another file, which can override the flags"),
};

std::vector<Flag> FlagsOf(const FlagRow& row) {
  std::vector<Flag> flags;
  for (const std::string& spelling : Words(row.flags)) {
    const size_t end = std::min(spelling.find_first_of("=*?"), spelling.size());
    Flag& flag = flags.emplace_back(Flag{.name = spelling.substr(0, end), .row = &row});
    flag.takes_truth = spelling.ends_with('?');
    if (end == spelling.size() || flag.takes_truth) continue;
    flag.arity = spelling[end] == '=' ? Flag::Arity::kOne : Flag::Arity::kMany;
    flag.neutral_values = Words(spelling.substr(end + 1), "|");
  }
  return flags;
}

std::vector<const FlagRow*> AllRows() {
  std::vector<const FlagRow*> rows;
  for (const std::span<const FlagRow> part : {std::span<const FlagRow>(kRows), IdleRows()}) {
    for (const FlagRow& row : part) rows.push_back(&row);
  }
  return rows;
}

std::string Spellings(const FlagRow& row) {
  std::vector<std::string> spellings;
  for (const Flag& flag : FlagsOf(row)) {
    spellings.push_back("`--" + flag.name + "`");
    if (row.verdict == Verdict::kUnsupported && !flag.neutral_values.empty())
      spellings.back() += " (unless " + Alternatives(flag.neutral_values, "`") + ")";
  }
  return Join(spellings, ", ");
}

std::string CopyRemark(const FlagRow& row) {
  std::vector<std::string> sentences;
  if (!row.value.empty()) sentences.push_back(fmt::format("Sets `{}`.", row.value));
  if (!row.fallback.empty()) sentences.push_back(fmt::format("Default: `{}`.", row.fallback));
  if (!row.remark.empty()) sentences.emplace_back(row.remark);
  return Join(sentences, " ");
}

}  // namespace

const std::vector<Flag>& KnownFlags() {
  static const std::vector<Flag> flags = [] {
    std::vector<Flag> all;
    for (const FlagRow* row : AllRows()) {
      for (Flag& flag : FlagsOf(*row)) all.push_back(std::move(flag));
    }
    return all;
  }();
  return flags;
}

std::string FlagName(std::string_view spelling) {
  std::string name(spelling.substr(std::min(spelling.find_first_not_of('-'), spelling.size())));
  for (char& c : name) c = c == '_' ? '-' : IsLetter(c) ? static_cast<char>(c | 0x20) : c;
  return name;
}

const Flag* FindFlag(std::string_view spelling) {
  static const std::map<std::string, const Flag*> by_name = [] {
    std::map<std::string, const Flag*> all;
    for (const Flag& flag : KnownFlags()) all[FlagName(flag.name)] = &flag;
    // Megatron-LM gives the switches that it derives from its config classes both spellings.
    for (const Flag& flag : KnownFlags()) {
      if (flag.name.starts_with("no-") && flag.arity == Flag::Arity::kNone)
        all.emplace("disable" + FlagName(flag.name).substr(2), &flag);
    }
    return all;
  }();
  const auto found = by_name.find(FlagName(spelling));
  return found == by_name.end() ? nullptr : found->second;
}

std::string FlagReference() {
  std::string mapped = "### Mapped\n\n| Flags | Key | Remarks |\n|---|---|---|\n";
  std::string harmless = "\n### Harmless\n\n| Flags | Why |\n|---|---|\n";
  std::string unsupported = "\n### Unsupported\n\n| Flags | They ask for |\n|---|---|\n";
  for (const FlagRow* each : AllRows()) {
    const FlagRow& row = *each;
    if (row.key.empty()) {
      (row.verdict == Verdict::kHarmless ? harmless : unsupported) +=
          fmt::format("| {} | {} |\n", Spellings(row), row.remark);
    } else {
      mapped += fmt::format("| {} | `{}` | {} |\n", Spellings(row), row.key,
                            row.verdict == Verdict::kCopied ? CopyRemark(row) : std::string(row.remark));
    }
  }
  return mapped + harmless + unsupported + RestatementReference();
}

}  // namespace mplan::importer
