// MiniMax-M2. With N for RMSNorm, which for q and k spans all heads at once:
//
//   h = N(x);  x += Wo attention(rope(N(Wq h)), rope(N(Wk h)), Wv h)     RoPE is partial
//   h = N(x);  x += MoE(h)                                               with sigmoid scores
//
// Those norms need every head, so under tensor parallelism each rank computes all of q and k.
#include "models/layers/attention.h"
#include "models/layers/decoder.h"
#include "models/layers/ffn.h"

namespace tessera {
namespace {

struct Layer : SelfAttention, Ffn {
  NormWeight attention_norm, q_norm, k_norm;
};

class MiniMaxM2 final : public Decoder {
 public:
  MiniMaxM2(const Settings& settings, WeightSet& weights) {
    const int width = settings.size({"embedding_length", "hidden_size"});
    const HeadShape heads = read_heads(settings, 128);
    const double rotated = settings.size({"", "rotary_dim"}, heads.size);
    const AttentionReader attention{weights, heads, width,
                                    read_partial_rope(settings, heads.size, rotated / heads.size)};
    const NormReader norm = norm_reader(settings, weights);
    const ExpertShape experts = read_expert_shape(
        settings, width,
        {.intermediate_size = {"expert_feed_forward_length", "intermediate_size"}});
    require_activation(settings);
    shard_ = weights.shard().heads(heads);
    q_ = {0, attention.query_width()};
    k_ = {q_.count, attention.key_width()};
    v_ = {q_.count + k_.count, shard_.keys.count};
    shape_ = attention.describe("minimax-m2");
    if (is_shard()) shape_.branch_width = shard_.queries.count + 2 * v_.count;

    read_embedding(weights, "model.embed_tokens.weight");
    for (int index = 0; index < settings.size({"block_count", "num_hidden_layers"}); ++index) {
      weights.begin_layer(index);
      const Name prefix = layer_prefix("model.", index);
      const Name block = within(prefix, "", "block_sparse_moe");
      Layer& w =
          layers_.emplace_back(Layer{attention.read_whole(within(prefix, "", "self_attn"), width)});
      if (w.heads.bias != nullptr)
        settings.reject({"attention.bias", "attention_bias"}, "is not supported");
      weights.shard_outputs(w.qkv, {q_, k_, shard_.keys.after(v_.first)});
      weights.shard_inputs(w.attention_out, {shard_.queries});
      w.attention_norm = norm(within(prefix, "attn_norm.weight", "input_layernorm.weight"), width);
      w.q_norm = norm(within(prefix, "attn_q_norm.weight", "self_attn.q_norm.weight"), q_.count);
      w.k_norm = norm(within(prefix, "attn_k_norm.weight", "self_attn.k_norm.weight"), k_.count);
      w.ffn_norm =
          norm(within(prefix, "ffn_norm.weight", "post_attention_layernorm.weight"), width);
      w.moe = {read_sigmoid_router(settings, weights, block, experts),
               read_experts(weights, within(block, "", "experts"), experts)};
      shape_.layers.emplace_back();
    }
    read_head(settings, weights, norm({"output_norm.weight", "model.norm.weight"}, width), false);
  }

  Tensor layer(Step& s, int index, Tensor x) const override {
    const Layer& w = layers_[index];
    const Tensor qkv = s.project(s.rms_norm(x, w.attention_norm), *w.qkv);
    s.device().run(CopyColumnsOp{q_.of(qkv), w.q_norm.on_device(), qkv, q_.first});
    s.device().run(CopyColumnsOp{k_.of(qkv), w.k_norm.on_device(), qkv, k_.first});
    w.attend(s, is_shard() ? own_heads(s, qkv) : qkv, x);
    return w.feed_forward(s, x);
  }

 private:
  bool is_shard() const { return shard_.own != shard_.whole; }

  Tensor own_heads(Step& s, Tensor qkv) const {
    const Tensor own = s.new_branch(shape_.branch_width);
    for (int first = 0; const Columns run : {shard_.queries, shard_.keys.after(k_.first), v_}) {
      s.device().run(CopyColumnsOp{run.of(qkv), {}, own, first});
      first += run.count;
    }
    return own;
  }

  HeadShard shard_;
  Columns q_, k_, v_;  // Of qkv's result.
  std::vector<Layer> layers_;
};

}  // namespace

std::unique_ptr<Family> read_minimax_m2(const Settings& settings, WeightSet& weights) {
  return std::make_unique<MiniMaxM2>(settings, weights);
}

}  // namespace tessera
