// Safetensors have DeepSeek's own names. transformers saves them under "model.", and renames a few.
#include "models/deepseek4/weights.h"

#include <fmt/format.h>

#include <array>
#include <string>

#include "models/drafters/target.h"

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
    int index = 0;
    for (; index < std::ssize(config_.layers); ++index) {
      weights_.begin_layer(index);
      prefix_ = {fmt::format("blk.{}", index), fmt::format("{}layers.{}", root_, index)};
      kind_ = config_.layers[index];
      w.layers.push_back(layer());
    }
    w.head_mixer =
        head_mixer("output_hc_", root_,
                   norm({"output_norm.weight", root_ + "norm.weight"}, config_.hidden_size));
    const Name output = either({"output.weight", "head.weight"}, "lm_head.weight");
    w.output = weights_.token_matrix(config_.hidden_size, {output, vocab_});

    // The layers of multi-token prediction.
    weights_.skip_all({"mtp.", "mtp."});
    weights_.skip_all({"", "model.mtp."});
    for (; index < config_.stored_layers; ++index)
      weights_.skip_all({fmt::format("blk.{}.", index), ""});
    return w;
  }

  // llama.cpp's files have the head as one more layer, and ds4's under DeepSeek's own prefix.
  std::optional<MtpWeights> read_mtp(const Weights& target) {
    const bool own_prefix = weights_.has_any({"mtp.0.", ""});
    prefix_ = {own_prefix ? "mtp.0" : fmt::format("blk.{}", config_.layers.size()),
               weights_.has_any({"", "model.mtp."}) ? "model.mtp.0" : "mtp.0"};
    const auto around = [&](const std::string& part, const std::string& nextn = "") {
      return weight(own_prefix ? part : "nextn." + (nextn.empty() ? part : nextn), part);
    };
    if (!weights_.has(around("eh_proj")) && !weights_.has(around("h_proj"))) return std::nullopt;

    const int width = config_.hidden_size;
    const TokenTables tables =
        read_token_tables(weights_, {target.embedding, target.output}, target.vocab,
                          around("embed_tokens"), around("head", "shared_head_head"));
    const Name output_norm = around("norm", "shared_head_norm");
    const Weights model{
        .vocab = target.vocab,
        .plain_frequencies = weights_.constant(config_.plain_frequencies),
        .layers = {layer()},
        .head_mixer = head_mixer(
            own_prefix ? "mtp.0.hc_head_" : "output_hc_", prefix_.safetensors + ".",
            weights_.has(output_norm) ? norm(output_norm, width) : target.head_mixer.norm),
        .output = tables.output};

    const std::vector<float> of_one = weights_.read_vector({around("hnorm"), width});
    std::vector<float> hidden_norm, gates(kGates);
    for (int stream = 0; stream < kStreams; ++stream) {
      hidden_norm.insert(hidden_norm.end(), of_one.begin(), of_one.end());
      gates[kMatrixGates + stream * kStreams + stream] = 1;
    }
    return MtpWeights{model,
                      {.embedding = tables.embedding,
                       .embedding_norm = norm(around("enorm"), width),
                       .hidden_norm = {weights_.constant(std::move(hidden_norm)), config_.eps},
                       .join = around("eh_proj"),
                       .for_embedding = around("e_proj"),
                       .for_hidden = around("h_proj"),
                       .idle_gates = std::move(gates)}};
  }

 private:
  Name name(const std::string& gguf, const std::string& safetensors) const {
    return {prefix_.gguf + "." + gguf, prefix_.safetensors + "." + safetensors};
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

  Layer layer() { return {layer_mixer("attn"), attention(), layer_mixer("ffn"), feed_forward()}; }

  template <class NameOf>
  MixerWeights mixer(const NameOf& name_of, int gates, int parts, NormWeight input_norm) {
    return {weights_.array(name_of("fn"), {gates, int64_t{kStreams} * config_.hidden_size}),
            weights_.array(name_of("base"), {gates}), weights_.array(name_of("scale"), {parts}),
            input_norm};
  }

  MixerWeights layer_mixer(const std::string& sublayer) {
    const auto name_of = [&](const char* part) {
      const std::string stem = fmt::format("hc_{}_{}", sublayer, part);
      return name(stem + ".weight", stem);
    };
    return mixer(name_of, kGates, 3,
                 norm(weight(sublayer + "_norm", sublayer + "_norm"), config_.hidden_size));
  }

  MixerWeights head_mixer(const std::string& gguf, const std::string& root,
                          NormWeight output_norm) {
    const auto name_of = [&](const std::string& part) {
      return either({gguf + part + ".weight", root + "hc_head.hc_" + part},
                    root + "hc_head_" + part);
    };
    return mixer(name_of, kStreams, 1, output_norm);
  }

  void add_compressor(AttentionWeights& w, Stack& in, const std::string& gguf,
                      const std::string& safetensors, int width) {
    const Compressor shape{.ratio = kind_.ratio, .width = width, .overlap = kind_.indexed};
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
    if (kind_.ratio > 0) {
      add_compressor(w, in, "attn_compressor", "attn.compressor", kLatentHeadSize);
      w.frequencies = weights_.constant(config_.compressed_frequencies);
    }
    if (kind_.indexed) {
      add_compressor(w, in, "indexer_compressor", "attn.indexer.compressor", kIndexHeadSize);
      w.index_weights =
          in.add(weight("indexer.proj", "attn.indexer.weights_proj"), config_.index_heads);
      w.index_heads = queries.add(weight("indexer.attn_q_b", "attn.indexer.wq_b"),
                                  config_.index_heads * kIndexHeadSize);
    }
    w.in = weights_.matrix(config_.hidden_size, in.parts);
    w.in_width = in.width;
    w.queries = weights_.matrix(config_.latent_width, queries.parts);
    const std::vector<float> sinks =
        weights_.read_vector({name("attn_sinks.weight", "attn.attn_sink"), config_.heads.heads});
    w.sinks = weights_.learned(select_rows(sinks, std::array{config_.own_heads()}));
    w.grouped_out = weights_.diagonal_matrix(
        config_.query_width() / config_.output_groups,
        {weight("attn_output_a", "attn.wo_a"), config_.low_rank_width()}, config_.output_groups);
    w.out = weights_.matrix(config_.low_rank_width(),
                            {{weight("attn_output_b", "attn.wo_b"), config_.hidden_size}});
    take_shard(w);
    return w;
  }

  // Every rank has the one KV head, the compressors and the indexer.
  void take_shard(AttentionWeights& w) {
    const Columns heads = config_.own_heads().times(config_.heads.size);
    const Columns low_rank = config_.own_groups.times(config_.output_rank);
    weights_.shard_outputs(w.queries, {heads, w.index_heads});
    w.heads.count = w.index_heads.first = heads.count;
    weights_.shard_outputs(w.grouped_out, {low_rank});
    weights_.shard_inputs(w.out, {low_rank});
  }

  RouterWeights router() {
    const ExpertShape& experts = config_.experts;
    RouterWeights w{.matrix = weights_.float_matrix(
                        config_.hidden_size, {{weight("ffn_gate_inp", "ffn.gate"), experts.count}}),
                    .score = ExpertScore::kSqrtSoftplus,
                    .renormalise = config_.renormalise,
                    .scale = config_.expert_scale};
    const Name bias = name("exp_probs_b.bias", "ffn.gate.bias");
    weights_.skip({name("exp_probs_b_vl.bias", "").gguf, ""});  // It routes the tokens of images.
    if (kind_.hashed) {
      w.table = weights_.table(name("ffn_gate_tid2eid.weight", "ffn.gate.tid2eid"),
                               {vocab_, experts.top_k}, experts.count);
      weights_.skip(bias);
    } else if (weights_.has(bias)) {
      w.bias = weights_.array(bias, {experts.count});
    }
    return w;
  }

  FeedForwardWeights feed_forward() {
    const Name experts{prefix_.gguf, name("", "ffn.experts").safetensors};
    const int hidden = config_.shared_hidden;
    const FeedForwardWeights w{
        .routed = {router(),
                   read_experts(weights_, experts, config_.experts, config_.routed_activation)},
        .shared_gate_up = weights_.gated_matrix(
            config_.hidden_size, {weight("ffn_gate_shexp", "ffn.shared_experts.w1"), hidden},
            {weight("ffn_up_shexp", "ffn.shared_experts.w3"), hidden}, config_.shared_activation),
        .shared_down = weights_.matrix(
            hidden, {{weight("ffn_down_shexp", "ffn.shared_experts.w2"), config_.hidden_size}})};
    weights_.shard_ffn(w.shared_gate_up, w.shared_down);
    return w;
  }

  const Config& config_;
  WeightSet& weights_;
  std::string root_;
  int vocab_ = 0;
  Name prefix_;  // Of the layer's names.
  LayerKind kind_;
};

}  // namespace

Weights read_weights(const Config& config, WeightSet& weights) {
  return Reader(config, weights).read();
}

std::optional<MtpWeights> read_mtp_weights(const Config& config, WeightSet& weights,
                                           const Weights& target) {
  return Reader(config, weights).read_mtp(target);
}

}  // namespace tessera::deepseek4
