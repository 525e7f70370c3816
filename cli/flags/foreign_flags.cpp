#include "cli/flags/foreign_flags.h"

namespace tessera::cli {
namespace {

using enum Fate;

constexpr std::string_view kAlways = "always so";
constexpr std::string_view kOff = "off, as it always is";
constexpr std::string_view kThreads = "tessera places its own threads";
constexpr std::string_view kLoading = "tessera has one way to load and lay out weights";
constexpr std::string_view kOneCache = "all slots share one paged KV cache";
constexpr std::string_view kSpeculation = "speculation sets itself up, and changes no reply";
constexpr std::string_view kOneLog = "the log has one form";
constexpr std::string_view kFromTemplate = "the chat template shows how calls and reasoning look";
constexpr std::string_view kNoAgent = "tessera runs no tools itself. Let the client run them";
constexpr std::string_view kNoAdapters = "there are no adapters. Merge it into the model first";
constexpr std::string_view kNoSampler = "tessera lacks this sampler. Try --min-p or --top-n-sigma";
constexpr std::string_view kRope = "use --rope-scaling, --rope-scale and --yarn-orig-ctx";

constexpr ForeignFlags kFlags[] = {
    // llama-server's that work under another name.
    {"--usage", 0, kWorks, "--help"},
    {"-hfr", 1, kWorks, "--hf-repo"},
    {"-cram", 1, kWorks, "--cache-ram"},
    {"--swa-checkpoints", 1, kWorks, "--ctx-checkpoints"},
    {"--log-verbose", 0, kWorks, "--verbose"},
    {"-lv --log-verbosity", 1, kWorks, "--verbosity"},
    {"-jf", 1, kWorks, "--json-schema-file"},
    {"--top-nsigma", 1, kWorks, "--top-n-sigma"},
    {"--typical", 1, kWorks, "--typical-p"},
    {"-sp", 0, kWorks, "--special"},
    {"-lm --load-mode", 1, kWorks, "--mlock", "mlock mmap+mlock"},
    {"--skip-chat-parsing", 0, kRefused, "use --reasoning-format none, and send no tools"},

    // llama-server's that cannot matter.
    {"-fa --flash-attn", 1, kIgnored, "attention is always fused", "off 0 false disabled"},
    {"--jinja --metrics --slots --warmup --ui --webui --cache-prompt --prefill-assistant -cb "
     "--cont-batching -kvu --kv-unified --no-context-shift -kvo --kv-offload --perf "
     "-bs --backend-sampling --no-skip-chat-parsing --models-autoload --check-tensors",
     0, kIgnored, kAlways},
    {"--no-ui-mcp-proxy --no-webui-mcp-proxy -no-ag --no-agent --no-cors-credentials", 0, kIgnored,
     kOff},
    {"--no-jinja", 0, kIgnored, "chats always go through a Jinja template"},
    {"--context-shift", 0, kIgnored,
     "a history is never cut: a prompt that is too long is refused, and a reply ends when the "
     "context is full"},
    {"--keep", 1, kIgnored, "a history is never cut"},
    {"-b --batch-size", 1, kIgnored, "-ub alone sets the tokens in a step"},
    {"-nocb --no-cont-batching", 0, kIgnored, "batching changes no reply"},
    {"-tb --threads-batch --threads-http -C --cpu-mask -Cr --cpu-range --cpu-strict --prio --poll "
     "-Cb --cpu-mask-batch -Crb --cpu-range-batch --cpu-strict-batch --prio-batch --poll-batch "
     "--numa",
     1, kIgnored, kThreads},
    {"--mmap --no-mmap -dio --direct-io -ndio --no-direct-io --repack -nr --no-repack --no-host "
     "--op-offload --no-op-offload",
     0, kIgnored, kLoading},
    {"-lm --load-mode", 1, kIgnored, kLoading},
    {"-no-kvu --no-kv-unified --swa-full --cache-idle-slots --no-cache-idle-slots", 0, kIgnored,
     kOneCache},
    {"-dt --defrag-thold --cache-reuse -sps --slot-prompt-similarity -cms --checkpoint-min-step", 1,
     kIgnored, kOneCache},
    {"-nkvo --no-kv-offload", 0, kIgnored, "a layer's KV cache is on the device that computes it"},
    {"--slot-save-path", 1, kIgnored, "slots are not saved; --cache-dir keeps prompts on disk"},
    {"-ngld --spec-draft-ngl --gpu-layers-draft --n-gpu-layers-draft -devd --spec-draft-device "
     "--device-draft -ctkd --spec-draft-type-k --cache-type-k-draft -ctvd --spec-draft-type-v "
     "--cache-type-v-draft -td --spec-draft-threads --threads-draft -tbd "
     "--spec-draft-threads-batch --threads-batch-draft -otd --spec-draft-override-tensor "
     "--override-tensor-draft -ncmoed --spec-draft-n-cpu-moe --spec-draft-ncmoe --n-cpu-moe-draft "
     "--spec-draft-p-split --draft-p-split -cd --ctx-size-draft -Cd --spec-draft-cpu-mask "
     "--cpu-mask-draft -Crd --spec-draft-cpu-range --cpu-range-draft --spec-draft-cpu-strict "
     "--cpu-strict-draft --spec-draft-prio --prio-draft --spec-draft-poll --poll-draft -Cbd "
     "--spec-draft-cpu-mask-batch --cpu-mask-batch-draft --spec-draft-cpu-strict-batch "
     "--cpu-strict-batch-draft --spec-draft-prio-batch --prio-batch-draft --spec-draft-poll-batch "
     "--poll-batch-draft -lcs --lookup-cache-static -lcd --lookup-cache-dynamic "
     "--spec-ngram-mod-n-match --spec-ngram-mod-n-min --spec-ngram-mod-n-max --spec-ngram-size-n "
     "--spec-ngram-size-m --spec-ngram-min-hits --spec-ngram-simple-size-n "
     "--spec-ngram-simple-size-m --spec-ngram-simple-min-hits --spec-ngram-map-k-size-n "
     "--spec-ngram-map-k-size-m --spec-ngram-map-k-min-hits --spec-ngram-map-k4v-size-n "
     "--spec-ngram-map-k4v-size-m --spec-ngram-map-k4v-min-hits",
     1, kIgnored, kSpeculation},
    {"-cmoed --spec-draft-cpu-moe --cpu-moe-draft --spec-draft-backend-sampling "
     "--no-spec-draft-backend-sampling",
     0, kIgnored, kSpeculation},
    {"--no-perf --log-prefix --no-log-prefix --log-timestamps --no-log-timestamps", 0, kIgnored,
     kOneLog},
    {"--log-colors", 1, kIgnored, kOneLog},
    {"-e --escape --no-escape", 0, kIgnored, "a flag's text is taken as it is"},
    {"--sse-ping-interval", 1, kIgnored, "a silent stream gets a sign of life every 2 s"},
    {"--props", 0, kIgnored, "/props can only be read"},
    {"--ui-config --webui-config --ui-config-file --webui-config-file", 1, kIgnored,
     "the page keeps its settings in the browser"},
    {"--mmproj-auto --mmproj-offload", 0, kIgnored, "the default"},
    {"--mtmd-batch-max-tokens", 1, kIgnored, "images are encoded one at a time"},
    {"--media-path", 1, kIgnored, "a request never opens a file: send an image's data"},
    {"--embd-normalize", 1, kIgnored, "the default", "2"},
    {"--lora-init-without-apply", 0, kIgnored, "there are no adapters"},
    {"--mirostat --dynatemp-range", 1, kIgnored, kOff, "0"},
    {"--adaptive-target", 1, kIgnored, kOff, "-1"},
    {"--mirostat-lr --mirostat-ent --dynatemp-exp --adaptive-decay", 1, kIgnored,
     "its sampler is off"},
    {"--samplers --sampler-seq --sampling-seq", 1, kIgnored, kAlways,
     "edskypmxt penalties;dry;top_n_sigma;top_k;typ_p;top_p;min_p;xtc;temperature"},
    {"--rope-freq-base --rope-freq-scale", 1, kIgnored, "the model's own", "0"},
    {"--yarn-ext-factor --yarn-attn-factor --yarn-beta-slow --yarn-beta-fast", 1, kIgnored,
     "the model's own", "-1"},

    // llama-server's that would change results or safety.
    {"--mirostat --dynatemp-range --adaptive-target", 1, kRefused, kNoSampler},
    {"--samplers --sampler-seq --sampling-seq", 1, kRefused,
     "the samplers have one order. Leave it out, and turn off those that you do not want"},
    {"--rope-freq-base --rope-freq-scale --yarn-ext-factor --yarn-attn-factor --yarn-beta-slow "
     "--yarn-beta-fast",
     1, kRefused, kRope},
    {"--override-kv", 1, kRefused, "change the file with gguf-set-metadata"},
    {"--lora --lora-scaled --control-vector --control-vector-scaled", 1, kRefused, kNoAdapters},
    {"--control-vector-layer-range", 2, kRefused, kNoAdapters},
    {"-mmu --mmproj-url", 1, kRefused, "download the file and pass --mmproj, or use -hf REPO"},
    {"--embd-normalize", 1, kRefused, "leave it out, and scale the embeddings in the client"},
    {"--spm-infill", 0, kRefused, "the prefix always comes first. Leave it out"},
    {"--reasoning-preserve --no-reasoning-preserve", 0, kRefused,
     "set the template's own variable for it with --chat-template-kwargs"},
    {"-mu --model-url -dr --docker-repo", 1, kRefused,
     "download the file and pass -m, or use -hf REPO"},
    {"--rpc", 1, kRefused, "a model runs on one machine. Use --device for its GPUs"},
    {"--reuse-port", 0, kRefused, "give each server a port of its own, behind a router"},
    {"--path", 1, kRefused, "tessera serves no files. Use a web server, and --cors-origins"},
    {"--cors-methods --cors-headers", 1, kRefused,
     "a page that --cors-origins lists may send any request. Leave it out"},
    {"--cors-credentials", 0, kRefused, "pages must send a key, not a cookie. Leave it out"},
    {"--tools --mcp-servers-config --mcp-servers-json", 1, kRefused, kNoAgent},
    {"-ag --agent --ui-mcp-proxy --webui-mcp-proxy", 0, kRefused, kNoAgent},
    {"--log-prompts-dir", 1, kRefused, "prompts are never logged. Log them in a proxy"},
    {"-cl --cache-list", 0, kRefused, "`hf cache ls` lists the same cache"},
    {"--completion-bash", 0, kRefused, "there is no such script. --help lists the flags"},
    {"--embd-gemma-default --fim-qwen-1.5b-default --fim-qwen-3b-default --fim-qwen-7b-default "
     "--fim-qwen-7b-spec --fim-qwen-14b-spec --fim-qwen-30b-default --gpt-oss-20b-default "
     "--gpt-oss-120b-default --vision-gemma-4b-default --vision-gemma-12b-default",
     0, kRefused, "name the model with -hf REPO, and its port with --port"},

    // vLLM's.
    {"--served-model-name", kManyValues, kWorks, "--alias"},
    {"--max-num-seqs", 1, kWorks, "--parallel"},
    {"--default-chat-template-kwargs", 1, kWorks, "--chat-template-kwargs"},
    {"--no-enable-prefix-caching", 0, kWorks, "--no-cache-prompt"},
    {"--ssl-keyfile", 1, kWorks, "--ssl-key-file"},
    {"--ssl-certfile", 1, kWorks, "--ssl-cert-file"},
    {"--language-model-only", 0, kWorks, "--no-mmproj"},
    {"--task --convert", 1, kWorks, "--embedding", "embed embedding"},
    {"--task", 1, kWorks, "--reranking", "score"},
    {"--task --runner --convert", 1, kIgnored, "the task comes from the model's files",
     "auto generate pooling none"},
    {"--enable-prefix-caching --enable-chunked-prefill --enable-auto-tool-choice "
     "--enable-reasoning --async-scheduling --enable-prompt-tokens-details",
     0, kIgnored, kAlways},
    {"--tool-call-parser --reasoning-parser --chat-template-content-format", 1, kIgnored,
     kFromTemplate},
    {"--trust-remote-code", 0, kIgnored, "no code of a model's is ever run"},
    {"--enforce-eager --enable-expert-parallel --disable-custom-all-reduce", 0, kIgnored,
     "tessera chooses its kernels and placement"},
    {"--compilation-config --distributed-executor-backend --attention-backend --cpu-offload-gb "
     "--guided-decoding-backend",
     1, kIgnored, "tessera chooses its kernels and placement"},
    {"--max-num-batched-tokens", 1, kIgnored, "-ub alone sets the tokens in a step"},
    {"--block-size --swap-space", 1, kIgnored, kOneCache},
    {"--speculative-config", 1, kIgnored, kSpeculation},
    {"--limit-mm-per-prompt", 1, kIgnored, "the limit on images is fixed"},
    {"--disable-log-requests --disable-log-stats --enable-log-requests", 0, kIgnored, kOneLog},
    {"--uvicorn-log-level", 1, kIgnored, kOneLog},
    {"-pp --pipeline-parallel-size -dp --data-parallel-size", 1, kIgnored, "the default", "1"},
    {"--kv-cache-dtype --generation-config --tokenizer-mode", 1, kIgnored, "the default", "auto"},
    {"--load-format", 1, kIgnored, kLoading, "auto safetensors gguf"},
    {"--dtype", 1, kIgnored, "weights keep the type of their file", "auto half float16 bfloat16"},
    {"-q --quantization", 1, kIgnored, "weights keep the type of their file",
     "gguf awq awq_marlin gptq gptq_marlin compressed-tensors"},
    {"-pp --pipeline-parallel-size", 1, kRefused, "list the GPUs with --device cuda:0,cuda:1"},
    {"-dp --data-parallel-size", 1, kRefused, "start a server for each GPU, behind a router"},
    {"--kv-cache-dtype", 1, kRefused, "use -ctk q8_0 -ctv q8_0 for a cache of 8 bits"},
    {"--dtype -q --quantization --load-format", 1, kRefused,
     "weights keep the type of their file. Leave it out, or use --quantize q8_0 or q4_0"},
    {"--generation-config --override-generation-config", 1, kRefused,
     "set the defaults with --temp, --top-k, --top-p and --min-p"},
    {"--tokenizer --tokenizer-mode", 1, kRefused, "the tokenizer is always the model's own"},
    {"--hf-overrides", 1, kRefused, "for a longer context, use --rope-scaling and --rope-scale"},
    {"--task --runner --convert", 1, kRefused,
     "a model generates, embeds or ranks. Leave it out, or use --embedding or --reranking"},
    {"--download-dir", 1, kRefused, "set the variable HF_HUB_CACHE"},
    {"--allowed-origins", 1, kRefused, "use --cors-origins ORIGIN,..."},
    {"--root-path", 1, kRefused, "leave it out if the proxy removes the path, or use --api-prefix"},
    {"--config", 1, kRefused, "give its settings as flags, or as TESSERA_ variables"},
    {"--enable-lora", 0, kRefused, kNoAdapters},
    {"--lora-modules", kManyValues, kRefused, kNoAdapters},
};

}  // namespace

std::span<const ForeignFlags> foreign_flags() { return kFlags; }

}  // namespace tessera::cli
