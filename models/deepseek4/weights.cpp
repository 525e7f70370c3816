// Safetensors have DeepSeek's own names. transformers saves them under "model.", and renames a few.
#include "models/deepseek4/weights.h"

#include <fmt/format.h>

#include <string>

namespace tessera::deepseek4 {
namespace {

// The parts of a stacked matrix, and the columns of each in the GEMM's output.
struct Stack {
  std::vector<Part> parts;
  int width = 0;

  Columns add(const Name& name, int rows) {
    parts.push_back({name, rows});
    width += rows;
    return {width - rows, rows};
  }
};

class Reader {
 public:
  Reader(const Config& config, WeightSet& weights)
      : config_(config),
        weights_(weights),
        root_(weights.has({"", "norm.weight"}) ? "" : "model.") {}

  Weights read() {
    const Name embedding =
        either({"token_embd.weight", root_ + "embed_tokens.weight"}, root_ + "embed.weight");
    vocab_ = weights_.rows_of(embedding);
    Weights w{.vocab = vocab_,
              .embedding = weights_.token_matrix(config_.hidden_size, {embedding, vocab_}),
              .plain_frequencies = weights_.constant(config_.plain_frequencies),
              .compressed_frequencies = weights_.constant(config_.compressed_frequencies)};
    for (layer_ = 0; layer_ < std::ssize(config_.layers); ++layer_) {
      weights_.begin_layer(layer_);
      w.layers.push_back({layer_mixer("attn"), attention(), layer_mixer("ffn"), feed_forward()});
    }
    w.head_mixer = head_mixer();
    const Name output = either({"output.weight", "head.weight"}, "lm_head.weight");
    w.output = weights_.token_matrix(config_.hidden_size, {output, vocab_});

    // The layers of multi-token prediction.
    weights_.skip_all({"mtp.", root_ + "mtp."});
    for (; layer_ < config_.stored_layers; ++layer_) weights_.skip_all(name("", ""));
    return w;
  }

 private:
  Name name(const std::string& gguf, const std::string& safetensors) const {
    return {fmt::format("blk.{}.{}", layer_, gguf),
            fmt::format("{}layers.{}.{}", root_, layer_, safetensors)};
  }
  Name weight(const std::string& gguf, const std::string& safetensors) const {
    return name(gguf + ".weight", safetensors + ".weight");
  }
  Name either(const Name& usual, const std::string& safetensors) const {
    return weights_.has({"", safetensors}) ? Name{usual.gguf, safetensors} : usual;
  }
  NormWeight norm(const Name& name, int size) {
    return {weights_.vector({{name, size}}), config_.eps};
  }
  const LayerKind& kind() const { return config_.layers[layer_]; }

  template <class NameOf>
  MixerWeights mixer(const NameOf& name_of, int gates, int parts, const Name& norm_name) {
    return {weights_.array(name_of("fn"), {gates, int64_t{kStreams} * config_.hidden_size}),
            weights_.array(name_of("base"), {gates}), weights_.array(name_of("scale"), {parts}),
            norm(norm_name, config_.hidden_size)};
  }

  MixerWeights layer_mixer(const std::string& sublayer) {
    const auto name_of = [&](const char* part) {
      const std::string stem = fmt::format("hc_{}_{}", sublayer, part);
      return name(stem + ".weight", stem);
    };
    return mixer(name_of, kGates, 3, weight(sublayer + "_norm", sublayer + "_norm"));
  }

  MixerWeights head_mixer() {
    const auto name_of = [&](const std::string& part) {
      return either({"output_hc_" + part + ".weight", root_ + "hc_head.hc_" + part},
                    root_ + "hc_head_" + part);
    };
    return mixer(name_of, kStreams, 1, {"output_norm.weight", root_ + "norm.weight"});
  }

  void add_compressor(AttentionWeights& w, Stack& in, const std::string& gguf,
                      const std::string& safetensors, int width) {
    const Compressor shape{.ratio = kind().ratio, .width = width, .overlap = kind().indexed};
    const int inputs = shape.input_width();
    w.compressors.push_back(
        {.shape = shape,
         .values = in.add(weight(gguf + "_kv", safetensors + ".wkv"), inputs),
         .gates = in.add(weight(gguf + "_gate", safetensors + ".wgate"), inputs),
         .bias = weights_.array(name(gguf + "_ape.weight", safetensors + ".ape"),
                                {shape.ratio, inputs}),
         .norm = norm(weight(gguf + "_norm", safetensors + ".norm"), width),
         .state_offset = w.state_bytes});
    w.state_bytes += shape.state_bytes();
  }

  AttentionWeights attention() {
    AttentionWeights w;
    Stack in;
    Stack queries;
    w.latent = in.add(weight("attn_q_a", "attn.wq_a"), config_.latent_width);
    w.latent_norm = norm(weight("attn_q_a_norm", "attn.q_norm"), config_.latent_width);
    w.row = in.add(weight("attn_kv", "attn.wkv"), kLatentHeadSize);
    w.row_norm =
        norm(either(weight("attn_kv_a_norm", "attn.norm"), weight("", "attn.kv_norm").safetensors),
             kLatentHeadSize);
    w.heads = queries.add(weight("attn_q_b", "attn.wq_b"), config_.query_width());
    if (kind().ratio > 0) {
      add_compressor(w, in, "attn_compressor", "attn.compressor", kLatentHeadSize);
      w.frequencies = weights_.constant(config_.compressed_frequencies);
    }
    if (kind().indexed) {
      add_compressor(w, in, "indexer_compressor", "attn.indexer.compressor", kIndexHeadSize);
      w.index_weights =
          in.add(weight("indexer.proj", "attn.indexer.weights_proj"), config_.index_heads);
      w.index_heads = queries.add(weight("indexer.attn_q_b", "attn.indexer.wq_b"),
                                  config_.index_heads * kIndexHeadSize);
    }
    w.in = weights_.matrix(config_.hidden_size, in.parts);
    w.in_width = in.width;
    w.queries = weights_.matrix(config_.latent_width, queries.parts);
    w.sinks = weights_.array(name("attn_sinks.weight", "attn.attn_sink"), {config_.heads.heads});
    w.grouped_out = weights_.diagonal_matrix(
        config_.query_width() / config_.output_groups,
        {weight("attn_output_a", "attn.wo_a"), config_.low_rank_width()}, config_.output_groups);
    w.out = weights_.matrix(config_.low_rank_width(),
                            {{weight("attn_output_b", "attn.wo_b"), config_.hidden_size}});
    return w;
  }

  RouterWeights router() {
    const ExpertShape& experts = config_.experts;
    RouterWeights w{.matrix = weights_.float_matrix(
                        config_.hidden_size, {{weight("ffn_gate_inp", "ffn.gate"), experts.count}}),
                    .score = ExpertScore::kSqrtSoftplus,
                    .renormalise = config_.renormalise,
                    .scale = config_.expert_scale};
    const Name bias = name("exp_probs_b.bias", "ffn.gate.bias");
    if (kind().hashed) {
      w.table = weights_.table(name("ffn_gate_tid2eid.weight", "ffn.gate.tid2eid"),
                               {vocab_, experts.top_k}, experts.count);
      weights_.skip(bias);
    } else if (weights_.has(bias)) {
      w.bias = weights_.array(bias, {experts.count});
    }
    return w;
  }

  FeedForwardWeights feed_forward() {
    const Name experts{fmt::format("blk.{}", layer_), name("", "ffn.experts").safetensors};
    const int hidden = config_.shared_hidden;
    return {
        .routed = {router(),
                   read_experts(weights_, experts, config_.experts, config_.routed_activation)},
        .shared_gate_up = weights_.gated_matrix(
            config_.hidden_size, {weight("ffn_gate_shexp", "ffn.shared_experts.w1"), hidden},
            {weight("ffn_up_shexp", "ffn.shared_experts.w3"), hidden}, config_.shared_activation),
        .shared_down = weights_.matrix(
            hidden, {{weight("ffn_down_shexp", "ffn.shared_experts.w2"), config_.hidden_size}})};
  }

  const Config& config_;
  WeightSet& weights_;
  std::string root_;
  int vocab_ = 0;
  int layer_ = 0;
};

}  // namespace

Weights read_weights(const Config& config, WeightSet& weights) {
  return Reader(config, weights).read();
}

}  // namespace tessera::deepseek4
