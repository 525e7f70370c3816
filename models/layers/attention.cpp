#include "models/layers/attention.h"

#include <algorithm>
#include <cmath>

#include "models/layers/decoder.h"

namespace tessera {

void SelfAttention::attend(Step& s, Slice projected, Tensor x) const {
  const Activations attended = s.rotate_and_attend(projected, heads, attention);
  if (s.output_is_needed()) s.add_projection(x, attended, *attention_out);
}

ModelShape AttentionReader::describe(const char* family) const {
  return {.family = family,
          .context = rope.context,
          .hidden_size = hidden_size,
          .attention = {weights.shard().heads(heads).own},
          .residual_width = hidden_size,
          .projection_width = query_width() + 2 * key_width(),
          .activation_width = std::max(hidden_size, query_width())};
}

SelfAttention AttentionReader::read(const Name& prefix, int inputs) const {
  const SelfAttention w = read_whole(prefix, inputs);
  weights.shard_attention(weights.shard().heads(heads), w.qkv, w.attention_out, w.heads.bias);
  return w;
}

SelfAttention AttentionReader::read_whole(const Name& prefix, int inputs) const {
  const auto name = [&](const std::string& part, const std::string& kind) {
    return within(prefix, "attn_" + part + "." + kind, part + "_proj." + kind);
  };
  const auto qkv = [&](const char* kind) {
    return std::vector<Part>{{name("q", kind), query_width()},
                             {name("k", kind), key_width()},
                             {name("v", kind), key_width()}};
  };
  weights.skip(within(prefix, "", "rotary_emb.inv_freq"));

  SelfAttention w;
  w.qkv = weights.stack(weights.take_parts(inputs, qkv("weight"), name("qkv", "weight")));
  w.heads = {.frequencies = rope.frequencies.empty() ? nullptr : weights.constant(rope.frequencies),
             .pairs = pairs,
             .rope_gain = rope.gain,
             .unrotated = heads.size - 2 * static_cast<int>(rope.frequencies.size()),
             .sections = rope.sections};
  if (weights.has(name("qkv", "bias")))
    w.heads.bias = weights.vector({{name("qkv", "bias"), query_width() + 2 * key_width()}});
  else if (needs_bias || weights.has(name("q", "bias")))
    w.heads.bias = weights.vector(qkv("bias"));
  w.attention.scale = 1 / std::sqrt(static_cast<float>(heads.size));
  const Name out = within(prefix, "attn_output.weight", std::string(out_name) + ".weight");
  w.attention_out = weights.matrix(query_width(), {{out, hidden_size}});
  return w;
}

}  // namespace tessera
