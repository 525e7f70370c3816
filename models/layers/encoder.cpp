#include "models/layers/encoder.h"

#include <algorithm>
#include <cmath>

#include "models/step/step.h"

namespace tessera {

void Encoder::declare(ModelShape& shape, int layers, int intermediate_size) {
  const int padded = padded_head_size(head_size);
  shape.attention = {{.heads = heads, .kv_heads = heads, .size = padded}};
  shape.layers.assign(layers, {.reads_layer = 0});
  shape.layers.front().reads_layer.reset();
  const int widest = std::max({3 * heads * head_size, intermediate_size, shape.hidden_size});
  shape.residual_width = std::max(shape.residual_width, shape.hidden_size);
  shape.projection_width = std::max(shape.projection_width, widest);
  shape.activation_width = std::max(shape.activation_width, widest);
  queries = shape.add_activation_workspace(heads * padded);
  results = shape.add_activation_workspace(heads * padded);
}

Activations linear(Step& s, Activations x, const Linear& w, Nonlinearity nonlinearity) {
  const Matrix& matrix = *w.weight->loaded;
  const Activations out = s.new_activations(x.rows, matrix.rows());
  const Tensor workspace{s.new_projection(out.cols).data, out.rows, out.cols};
  s.device().run(BiasGemmOp{x, matrix, address_of(w.bias), nonlinearity, workspace, out});
  return out;
}

Activations encoder_attention(Step& s, const Encoder& encoder, Activations qkv,
                              const EncoderHeads& heads) {
  const int padded = encoder.heads * padded_head_size(encoder.head_size);
  const Activations out = s.new_activations(qkv.cols / 3);
  s.device().run(EncoderAttentionOp{
      .qkv = qkv,
      .q_norm = heads.q_norm.on_device(),
      .k_norm = heads.k_norm.on_device(),
      .v_norm = heads.v_norm.on_device(),
      .rope = heads.rope,
      .scale = heads.scale > 0 ? heads.scale : 1 / std::sqrt(static_cast<float>(encoder.head_size)),
      .batch = s.batch(),
      .cache = s.cache(),
      .queries = s.activations(encoder.queries, padded),
      .results = s.activations(encoder.results, padded),
      .out = out});
  return out;
}

void encoder_layer(Step& s, const Encoder& encoder, const EncoderLayer& w, Tensor x,
                   const GridRope& rope) {
  // x += last(branch(layer_norm(x)))
  const auto sublayer = [&](const LayerNormWeight& norm, const Linear& last, const auto& branch) {
    const Activations normed = s.new_activations(x.cols);
    s.device().run(
        LayerNormOp{x, norm.on_device(), normed, encoder.post_norm, address_of(last.bias)});
    const Activations result = branch(normed);
    s.device().run(GemmOp{result, *last.weight->loaded, x, Write::kAdd});
  };
  sublayer(w.attention_norm, w.out, [&](Activations normed) {
    return encoder_attention(s, encoder, linear(s, normed, w.qkv), {.rope = rope});
  });
  sublayer(w.ffn_norm, w.down,
           [&](Activations normed) { return linear(s, normed, w.up, encoder.nonlinearity); });
}

}  // namespace tessera
