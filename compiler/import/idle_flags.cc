#include "compiler/import/idle_flags.h"

namespace mplan::importer {
namespace {

constexpr FlagRow Idle(std::string_view flags, std::string_view remark) {
  return {.verdict = FlagRow::Verdict::kHarmless, .flags = flags, .remark = remark};
}

constexpr FlagRow kRows[] = {
    Idle("batch-invariant-backend= batch-invariant-mode cuda-graph-warmup-steps= "
         "ddp-param-name-patterns-for-fp32-local-accumulation* ddp-reduce-scatter-with-fp32-accumulation "
         "gtp-remat-reduce-scatter-with-fp32-accumulation mlp-chunks-for-training= "
         "moe-mlp-glu-interleave-size= moe-permute-fusion-into-hybridep moe-router-padding-for-fp8 "
         "moe-router-padding-for-quantization moe-single-grouped-bias moe-single-grouped-weight "
         "moe-use-grouped-tensor no-gradient-reduce-div-fusion optimizer-cuda-graph output-logit-dtype= "
         "use-fused-weighted-squared-relu use-grouped-gemm-for-dense-mlp use-kitchen-attention",
         "It tunes kernels, or changes only rounding."),
    Idle("activation-offload-fraction= cpu-offloading-num-layers= cpu-offloading-retain-pinned-cpu-buffers "
         "create-all-gather-group delay-offload-until-cuda-graph delta-offload-bytes-across-pp-ranks= "
         "disable-symmetric-registration distributed-timeout-seconds-after-init= "
         "enable-full-sharding-in-hsdp ep-overlap-early-attn-memory-release eval-micro-batch-size= "
         "expert-tensor-parallel-num-weight-shards= fine-grained-offloading-max-inflight-offloads= "
         "fsdp-db-use-persist-buf-on-alloc-fail gtp-expert-remat-nccl-ub gtp-remat-nccl-ub "
         "gtp-remat-opt-in-modules* high-priority-a2a-comm-stream high-priority-stream-groups* "
         "keep-fp8-transpose-cache lazy-mpu-init megatron-fsdp-enable-fine-grained-param-gather "
         "megatron-fsdp-max-pool-double-buffer megatron-fsdp-version= min-offloaded-tensor-size= "
         "moe-deepep-num-sms= moe-flex-dispatcher-num-sms= moe-hybridep-num-blocks-permute= "
         "moe-hybridep-num-blocks-unpermute= moe-hybridep-num-sms-preprocessing= moe-hybridep-num-sms= "
         "moe-hybridep-pad-uneven-dispatch-inputs moe-ncclep-zero-copy moe-paged-stash "
         "moe-paged-stash-buffer-size-factor-cpu= moe-paged-stash-buffer-size-factor-cuda= "
         "moe-paged-stash-page-size= no-clone-scatter-output-in-embedding no-manual-gc-eval "
         "no-pin-cpu-grads no-pin-cpu-params no-tp-comm-bulk-dgrad no-tp-comm-bulk-wgrad "
         "no-tp-comm-overlap-ag no-tp-comm-overlap-rs no-tp-comm-split-ag no-tp-comm-split-rs "
         "no-use-layer-wise-param-layout overlap-dispatch-backward-with-experts-wgrad "
         "pipeline-model-parallel-comm-backend= sharp-enabled-group= suggested-communication-unit-size= "
         "symmetric-ar-type= tensor-parallel-num-weight-shards= torch-fsdp2-no-reshard-after-forward "
         "tp-comm-overlap-rs-dgrad train-sync-interval= use-ring-exchange-p2p "
         "use-torch-optimizer-for-cpu-offload",
         "It tunes how state is spread, sent or offloaded."),
    Idle("async-ckpt-cpu-priority= async-ckpt-io-priority= async-ckpt-use-cpu-shm "
         "ckpt-drop-redundant-extra-state ckpt-fully-parallel-load-exchange-algo= "
         "ckpt-fully-parallel-load-per-rank-objects ckpt-fully-parallel-load-process-group= "
         "ckpt-fully-parallel-save-process-group= ckpt-pg-tensors-cache-create ckpt-pg-tensors-cache-path= "
         "dist-ckpt-save-pre-mcore-014 dist-ckpt-workers= distrib-optim-fully-reshardable-mem-efficient "
         "load-main-params-from-ckpt no-ckpt-load-validate-sharding-integrity no-save-tokenizer-assets "
         "no-strict-fsdp-dtensor-load non-persistent-ckpt-type= non-persistent-global-ckpt-dir= "
         "non-persistent-local-ckpt-algo= non-persistent-local-ckpt-dir= non-persistent-save-interval= "
         "replication replication-factor= replication-jump= verify-integrity",
         "It tunes how checkpoints are stored."),
    Idle("dataloader-defer-npy-index-mmap dataloader-fast-cache-load disable-msc enable-msc "
         "no-pad-vocab-size no-tokenizer-sentencepiece-ignore-extra-whitespaces object-storage-cache-path= "
         "padded-vocab-size= per-dataset-sequences-path= tokenizer-hf-no-include-special-tokens "
         "tokenizer-hf-no-use-fast tokenizer-sentencepiece-legacy use-gigatoken",
         "It tunes how datasets are opened, how text is tokenized or how the vocabulary is padded."),
    Idle("adlr-autoresume adlr-autoresume-interval= calc-ft-timeouts enable-ft-package "
         "exit-signal-handler-for-dataloader exit-signal-handler-for-training exit-signal= "
         "ft-num-warmup-iters= inprocess-active-world-size= inprocess-barrier-timeout= "
         "inprocess-completion-timeout= inprocess-empty-cuda-cache inprocess-granularity= "
         "inprocess-hard-timeout= inprocess-heartbeat-interval= inprocess-heartbeat-timeout= "
         "inprocess-last-call-wait= inprocess-max-iterations= inprocess-monitor-process-interval= "
         "inprocess-monitor-thread-interval= inprocess-progress-watchdog-interval= inprocess-restart "
         "inprocess-soft-timeout= inprocess-termination-grace-time=",
         "It concerns signals and restarts. See `job.restarts` and `job.spare_nodes`."),
    Idle("app-tag-run-name= app-tag-run-version= config-logger-dir= dump-param-to-param-group-map= "
         "flight-recorder-dump-path= flight-recorder-include-stack-trace flight-recorder-trace-buffer-size= "
         "gpu-sniff-test-interval= log-device-memory-used log-max-attention-logit log-memory-interval= "
         "moe-routing-trace-capture-hidden-states moe-routing-trace-capture-logits "
         "moe-routing-trace-dump-weights moe-routing-trace-max-training-iters= moe-routing-trace-path= "
         "no-barrier-with-level-1-timing no-flight-recorder-dump-on-timeout "
         "no-flight-recorder-extra-dump-on-exec no-flight-recorder-include-only-active nvtx-ranges "
         "one-logger-async one-logger-project= one-logger-run-name= otel-enabled otel-service-name= "
         "otel-span-groups= pytorch-profiler-collect-callstack pytorch-profiler-collect-chakra "
         "pytorch-profiler-collect-shapes record-shapes result-rejected-tracker-filename= "
         "run-workload-inspector-server save-activations-interval= save-dgrads-interval= "
         "save-params-interval= save-tokens-per-expert-interval= save-wgrads-interval= "
         "straggler-ctrlr-port= test-mode",
         "It records or checks the run."),
    Idle("ckpt-convert-save= ckpt-convert-update-legacy-dist-opt-format dsa-indexer-head-dim= "
         "dsa-indexer-k-norm-epsilon= dsa-indexer-k-norm-fp32 dsa-indexer-loss-coeff= dsa-indexer-n-heads= "
         "dsa-indexer-rope-interleaved dsa-indexer-skip-topk-offset= dsa-indexer-topk-freq= "
         "dsa-indexer-topk= dsa-indexer-use-sparse-loss dsa-kernel-backend= error-injection-type= "
         "fault-injector-delay-start-iteration= fault-injector-fault-delay= "
         "fault-injector-fault-probabilities= fault-injector-fault-types= fault-injector-mtti-seconds= "
         "fault-injector-offset-seconds= fault-injector-seed= fim-eod-token= fim-fragment-rate= "
         "fim-middle-token= fim-no-prefix= fim-pad-token= fim-prefix-token= fim-split-sample= fim-spm-rate= "
         "fim-suffix-token= fp4-param-gather fp4-quantizer-factory= fp4-recipe= "
         "fp8-quantizer-factory= kitchen-attention-backend= lion-beta1= lion-beta2= "
         "logits-load-decode-threads= logits-load-ignore-errors logits-load-kd-loss-alpha= "
         "logits-load-msc-prefetch-depth= logits-load-prefetch-factor= logits-save-dtype= "
         "logits-save-top-k= logits-save-top-p-min-k= logits-save-top-p= max-seqlen-per-dp-cp-rank= "
         "mhc-init-gating-factor= mhc-num-residual-streams= mhc-recompute-layer-num= "
         "mhc-sinkhorn-iterations= mla-down-proj-fusion moe-pad-expert-input-to-capacity "
         "moe-router-quantile-balancing-ema= moe-shared-expert-glu-interleave-size= moe-token-drop-policy= "
         "moe-upcycling-granularity= mrope-section* mtp-standalone muon-fp32-matmul-prec= muon-use-syrk "
         "mup-attn-scale-power= mup-base-head-dim= mup-base-hidden-size= mup-embedding-mult= "
         "mup-width-mult= no-dsa-indexer-rotate-activation no-dsa-indexer-scoring-relu "
         "no-use-tokenizer-model-from-checkpoint-args "
         "sft-tokenizer-prompt-format= sgd-momentum= tiktoken-num-special-tokens= "
         "use-grouped-gemm-for-shared-expert validation-set-names*",
         "It tunes a feature that another flag turns on."),
    Idle("bert-load= bert-no-binary-head biencoder-projection-dim= biencoder-shared-query-context-model "
         "block-data-path= classes-fraction= data-per-class-fraction= dino-bottleneck-size= "
         "dino-freeze-last-layer= dino-head-hidden-size= dino-local-crops-number= dino-local-img-size= "
         "dino-norm-last-layer dino-teacher-temp= dino-warmup-teacher-temp-epochs= "
         "dino-warmup-teacher-temp= disable-mamba-mem-eff-path embedding-path= evidence-data-path= "
         "gdp-cutedsl-kernel gdp-num-chunk-states-to-recompute= gdp-num-householder= head-lr-mult= "
         "ict-head-size= ict-load= img-h= img-w= indexer-batch-size= indexer-log-interval= iter-per-epoch= "
         "mamba-head-dim= mamba-num-groups= mamba-num-heads= mamba-state-dim= "
         "mamba-training-ssm-states-dtype= mask-factor= mask-prob= mask-type= num-channels= num-classes= "
         "patch-dim= query-in-block-prob= relative-attention-max-distance= relative-attention-num-buckets= "
         "retriever-report-topk-accuracies* retriever-score-scaling sample-rate= short-seq-prob= "
         "swin-backbone-type= titles-data-path= use-one-sent-docs vision-backbone-type= vision-pretraining "
         "vision-pretraining-type=",
         "Only Megatron-LM's other models read it."),
    Idle("grpo-clamp-eps-lower= grpo-clamp-eps-upper= grpo-entropy-term-weight= "
         "grpo-filter-groups-with-same-reward grpo-group-size= grpo-iterations= grpo-kl-beta= "
         "grpo-prompts-per-step= langrl-env-config= no-rl-inference-logprobs-is-correction "
         "no-rl-offload-inference-model-weights-when-idle no-rl-partial-rollouts no-rl-persist-cuda-graphs "
         "no-rl-skip-bos-token no-rl-training-cuda-graphs no-rl-use-sequence-packing "
         "no-rl-verify-model-weights-swap refit-method= rl-consumption-granularity= rl-default-temperature= "
         "rl-default-top-k= rl-default-top-p= rl-durable-rollout-bank rl-generation-lag= "
         "rl-importance-sampling-truncation-coef= rl-inference-expert-model-parallel-size= "
         "rl-inference-expert-tensor-model-parallel-size= rl-inference-logprobs-is-correction "
         "rl-inference-model-unified-memory-level= rl-inference-parsers* "
         "rl-inference-pipeline-model-parallel-size= rl-inference-tensor-model-parallel-size= "
         "rl-kv-cache-management-mode= rl-max-inflight-requests= "
         "rl-offload-inference-model-weights-when-idle rl-offload-optimizer-during-inference "
         "rl-partial-rollouts rl-persist-cuda-graphs rl-profile rl-profile-dir= rl-prompts-per-eval= "
         "rl-rollout-bank-dir= rl-rollout-bank-max-bytes= rl-sequence-packing-algo= "
         "rl-sequence-packing-max-sequences-per-bin= rl-skip-bos-token rl-submission-granularity= "
         "rl-training-cuda-graphs rl-use-sequence-packing rl-verify-model-weights-swap",
         "It serves only reinforcement learning."),
    Idle("bert-embedder-type= cache-mla-latents chat-template= decode-only-cuda-graphs "
         "enable-chunked-prefill flash-decode inference-batch-times-seqlen-threshold= "
         "inference-coordinator-port= inference-cuda-graph-all-prefills inference-cuda-graph-max-tokens= "
         "inference-cuda-graph-scope= inference-disable-ep-consensus inference-disable-triton-nvls-kernels "
         "inference-dynamic-batching inference-dynamic-batching-async-sched-mode= "
         "inference-dynamic-batching-block-size= inference-dynamic-batching-buffer-size-gb= "
         "inference-dynamic-batching-cuda-graph-mixed-prefill-count= "
         "inference-dynamic-batching-cuda-graph-sizing-distribution= "
         "inference-dynamic-batching-logprobs-mode= inference-dynamic-batching-mamba-memory-ratio= "
         "inference-dynamic-batching-max-requests= inference-dynamic-batching-max-tokens= "
         "inference-dynamic-batching-num-cuda-graphs= inference-dynamic-batching-paused-buffer-size-gb= "
         "inference-dynamic-batching-prefix-caching "
         "inference-dynamic-batching-prefix-caching-coordinator-policy= "
         "inference-dynamic-batching-prefix-caching-eviction-policy= "
         "inference-dynamic-batching-prefix-caching-mamba-gb= "
         "inference-dynamic-batching-prefix-caching-routing-alpha= "
         "inference-dynamic-batching-sampling-backend= "
         "inference-dynamic-batching-track-generated-token-events "
         "inference-dynamic-batching-track-paused-request-events "
         "inference-dynamic-batching-unified-memory-level= inference-fuse-tp-communication "
         "inference-grouped-gemm-backend= inference-logging-step-interval= inference-max-requests= "
         "inference-max-seq-length= inference-moe-disable-fused-quant-kernels "
         "inference-moe-token-dispatcher-type= inference-rng-tracker inference-shards= "
         "inference-text-gen-server-logging inference-use-synchronous-zmq-collectives "
         "inference-wandb-logging mamba-inference-conv-states-dtype= mamba-inference-ssm-states-dtype= "
         "max-tokens-to-oom= mlp-chunks-for-prefill= moe-pad-experts-for-cuda-graph-inference "
         "nccl-all-reduce-for-prefill no-inference-disable-ep-consensus "
         "no-inference-dynamic-batching-prefix-caching no-inference-text-gen-server-logging "
         "no-inference-use-synchronous-zmq-collectives no-inference-wandb-logging num-speculative-tokens= "
         "output-bert-embeddings use-legacy-static-engine use-same-sampling-seed-across-dp-ranks",
         "It serves only inference."),
};

}  // namespace

std::span<const FlagRow> IdleRows() { return kRows; }

}  // namespace mplan::importer
