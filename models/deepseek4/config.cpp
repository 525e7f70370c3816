// The GGUF dialects name their keys alike, and differ in which they leave out. A key that one of
// them does without has V4-Flash's value as its default.
#include "models/deepseek4/config.h"

#include <bit>
#include <string>

#include "kernels/hyper_connections/ops.h"
#include "kernels/sparse_attention/compressor_ops.h"
#include "models/layers/moe.h"
#include "models/layers/rope.h"
#include "weights/file.h"

namespace tessera::deepseek4 {
namespace {

constexpr int kIndexedRatio = 4;
constexpr int kHeavyRatio = 128;
constexpr int kSqrtSoftplusId = 4;
constexpr int kWidest = 1 << 20;

// For settings that the kernels are compiled for.
void require_value(const Settings& settings, const Name& key, int supported) {
  if (const int value = settings.count(key, supported); value != supported)
    settings.reject(key, fmt::format("is {}, and only {} is supported", value, supported));
}

void require_text(const Settings& settings, const Name& key, const std::string& supported) {
  if (const std::string value = settings.text(key, supported); value != supported)
    settings.reject(key, fmt::format("is {}, and only {} is supported", quote(value), supported));
}

int read_size(const Settings& settings, const Name& key, int most, int multiple = 1) {
  const int value = settings.size(key);
  if (value > most) settings.reject(key, fmt::format("is {}, and can be at most {}", value, most));
  if (value % multiple != 0)
    settings.reject(key, fmt::format("is {}, and must be a multiple of {}", value, multiple));
  return value;
}

void refuse_other_dialects(const Settings& settings) {
  if (const Name engram{"engram.layer_ids", "engram_layer_ids"}; settings.has(engram))
    settings.reject(engram, "belongs to DeepSeek-V4.1, an architecture that is not supported");
  if (settings.format() != FileFormat::kGguf) return;
  for (const char* key :
       {"hyper_connection.count", "hyper_connection.sinkhorn_iterations", "hash_layer_count",
        "attention.output_group_count", "attention.output_lora_rank"})
    if (!settings.has({key, ""}))
      settings.reject({key, ""},
                      "is missing, as in files made before llama.cpp supported this model; use a "
                      "GGUF for llama.cpp, ds4 or Lucebox");
}

// Files count a layer of multi-token prediction whether or not they hold it.
int count_layers(const Settings& settings, const WeightSet& weights, int stored) {
  const Name extra{"nextn_predict_layers", ""};
  const int trunk = stored - settings.count(extra, 0);
  if (!weights.has({fmt::format("blk.{}.nextn.eh_proj.weight", trunk), ""})) return stored;
  if (!weights.has({"blk.0.attn_norm.weight", ""}) || trunk == 0)
    settings.reject(extra, "describes all that this file holds: a draft head, without its model");
  return trunk;
}

LayerKind kind_by_name(const Settings& settings, const Name& types, const std::string& type) {
  if (type == "sliding_attention") return {};
  const bool indexed = type == "compressed_sparse_attention";
  if (!indexed && type != "heavily_compressed_attention")
    settings.reject(types, fmt::format("has {}, which is not supported", quote(type)));
  const Name key{"", "compress_rates." + type};
  const int ratio = settings.size(key, indexed ? kIndexedRatio : kHeavyRatio);
  if (ratio < 2 || ratio > kCheckpointTokens || !std::has_single_bit<unsigned>(ratio))
    settings.reject(key, fmt::format("must be a power of two from 2 to {}", kCheckpointTokens));
  return {ratio, indexed};
}

// The lists may go on past the last layer.
std::vector<LayerKind> read_layers(const Settings& settings, size_t count) {
  const Name types{"", "layer_types"};
  const Name ratios{"attention.compress_ratios", "compress_ratios"};
  std::vector<LayerKind> layers;
  if (settings.has(types)) {
    for (const std::string& type : settings.texts(types))
      layers.push_back(kind_by_name(settings, types, type));
  } else if (!settings.has(ratios) && settings.format() == FileFormat::kGguf) {
    // Lucebox's files may leave V4-Flash's pattern unsaid. The tensors' shapes then confirm it.
    layers.resize(2);
    while (layers.size() < count)
      layers.push_back(layers.size() % 2 == 0 ? LayerKind{kIndexedRatio, true}
                                              : LayerKind{kHeavyRatio, false});
  } else {
    for (const int ratio : settings.counts(ratios)) {
      if (ratio != 0 && ratio != kIndexedRatio && ratio != kHeavyRatio)
        settings.reject(ratios, fmt::format("has {}, and only 0, 4 and 128 are supported", ratio));
      layers.push_back({ratio, ratio == kIndexedRatio});
    }
  }
  if (layers.size() < count)
    settings.reject(settings.has(types) ? types : ratios,
                    fmt::format("describes {} of the {} layers", layers.size(), count));
  layers.resize(count);

  const Name mlp_types{"", "mlp_layer_types"};
  const auto named =
      settings.has(mlp_types) ? settings.texts(mlp_types) : std::vector<std::string>{};
  const size_t hashed = settings.count({"hash_layer_count", "num_hash_layers"}, 3);
  for (size_t i = 0; i < count; ++i)
    layers[i].hashed = i < named.size() ? named[i] == "hash_moe" : i < hashed;
  return layers;
}

void read_attention(const Settings& settings, Config& config) {
  require_value(settings, {"attention.head_count_kv", "num_key_value_heads"}, 1);
  require_value(settings, {"attention.key_length", "head_dim"}, kLatentHeadSize);
  require_value(settings, {"attention.value_length", ""}, kLatentHeadSize);
  require_value(settings, {"attention.indexer.key_length", "index_head_dim"}, kIndexHeadSize);
  config.heads = {.heads = read_size(settings, {"attention.head_count", "num_attention_heads"},
                                     kWidest / kLatentHeadSize),
                  .kv_heads = 1,
                  .size = kLatentHeadSize,
                  .window = settings.size({"attention.sliding_window", "sliding_window"})};
  config.latent_width = read_size(settings, {"attention.q_lora_rank", "q_lora_rank"}, kWidest, 4);

  const Name groups{"attention.output_group_count", "o_groups"};
  config.output_groups = settings.size(groups);
  if (config.heads.heads % config.output_groups != 0)
    settings.reject(groups, fmt::format("does not divide the {} heads", config.heads.heads));
  config.output_rank = read_size(settings, {"attention.output_lora_rank", "o_lora_rank"},
                                 kWidest / config.output_groups, 4);
  config.index_heads =
      read_size(settings, {"attention.indexer.head_count", "index_n_heads"}, kMaxIndexHeads);
  config.index_top = read_size(settings, {"attention.indexer.top_k", "index_topk"}, kWidest);
}

// Only layers with compressed rows use YaRN, and without its attention factor.
void read_frequencies(const Settings& settings, Config& config) {
  refuse_rope_flags(settings);
  require_value(settings, {"rope.dimension_count", "qk_rope_head_dim"}, kRopeColumns);
  const auto base = [&](const Name& key, const char* kind, double otherwise) {
    return settings.positive({"", fmt::format("rope_parameters.{}.rope_theta", kind)},
                             settings.positive(key, otherwise));
  };
  config.plain_frequencies =
      yarn_frequencies(kRopeColumns, base({"rope.freq_base", "rope_theta"}, "main", 1e4), {});

  const char* section = settings.has({"", "rope_scaling"}) ? "rope_scaling"
                        : settings.has({"", "rope_parameters.compress"})
                            ? "rope_parameters.compress"
                            : "rope_parameters";
  const auto key = [&](const std::string& gguf, const char* name) {
    return Name{"rope.scaling." + gguf, fmt::format("{}.{}", section, name)};
  };
  const Name type = key("type", settings.has(key("", "rope_type")) ? "rope_type" : "type");
  const std::string scaling =
      settings.text(type, settings.format() == FileFormat::kGguf ? "yarn" : "default");
  Yarn yarn;
  if (scaling != "default" && scaling != "none") {
    require_text(settings, type, "yarn");
    yarn = {.factor = settings.positive(key("factor", "factor"), 16),
            .original_context = settings.positive(
                key("original_context_length", "original_max_position_embeddings"), 65536),
            .beta_fast = settings.positive(key("yarn_beta_fast", "beta_fast"), 32),
            .beta_slow = settings.positive(key("yarn_beta_slow", "beta_slow"), 1)};
  }
  if (const Name gain = key("attn_factor", "attention_factor"); settings.positive(gain, 1) != 1)
    settings.reject(gain, "is not 1, which is not supported");
  config.compressed_frequencies = yarn_frequencies(
      kRopeColumns,
      base({"attention.compress_rope_freq_base", "compress_rope_theta"}, "compress", 1.6e5), yarn);
}

void read_moe(const Settings& settings, Config& config) {
  require_value(settings, {"expert_gating_func", ""}, kSqrtSoftplusId);
  require_text(settings, {"", "scoring_func"}, "sqrtsoftplus");
  require_text(settings, {"", "hidden_act"}, "silu");
  if (const Name groups{"expert_group_count", ""}; settings.count(groups, 0) > 1)
    settings.reject(groups, "asks for groups of experts, which are not supported");
  config.experts = read_expert_shape(settings, config.hidden_size,
                                     {.count = {"expert_count", "n_routed_experts"}});
  const Name shared{"expert_shared_count", "n_shared_experts"};
  config.shared_hidden = config.experts.intermediate_size;
  if (settings.has(shared))
    config.shared_hidden *= read_size(settings, shared, kWidest / config.experts.intermediate_size);
  config.expert_scale =
      static_cast<float>(settings.positive({"expert_weights_scale", "routed_scaling_factor"}, 1.5));
  config.renormalise = settings.flag({"expert_weights_norm", ""}, true);

  const double limit = settings.positive({"swiglu_clamp_exp", "swiglu_limit"}, 10);
  config.routed_activation.limit = static_cast<float>(limit);
  config.shared_activation.limit =
      static_cast<float>(settings.positive({"swiglu_clamp_shexp", ""}, limit));
}

}  // namespace

Config read_config(const Settings& settings, const WeightSet& weights) {
  refuse_other_dialects(settings);
  require_value(settings, {"hyper_connection.count", "hc_mult"}, kStreams);
  Config config{.hidden_size = read_size(settings, {"embedding_length", "hidden_size"}, kWidest, 4),
                .context = settings.size({"context_length", "max_position_embeddings"}, 1 << 20),
                .eps = static_cast<float>(
                    settings.positive({"attention.layer_norm_rms_epsilon", "rms_norm_eps"}, 1e-6)),
                .stored_layers = settings.size({"block_count", "num_hidden_layers"}),
                .sinkhorn_iterations = read_size(
                    settings, {"hyper_connection.sinkhorn_iterations", "hc_sinkhorn_iters"}, 1000),
                .gate_eps = static_cast<float>(
                    settings.positive({"hyper_connection.epsilon", "hc_eps"}, 1e-6))};
  config.layers = read_layers(settings, count_layers(settings, weights, config.stored_layers));
  read_attention(settings, config);
  read_frequencies(settings, config);
  read_moe(settings, config);
  config.own_groups =
      weights.shard().part(config.output_groups, config.output_rank, "groups of heads");
  return config;
}

}  // namespace tessera::deepseek4
