#include "models/qwen35/layer.h"

namespace tessera::qwen35 {

Layer::Layer(Reader& read, const Config& config)
    : sequence_norm(read.norm(read.weight("attn_norm", "input_layernorm"), config.hidden_size)),
      sequence(read.sequence()),
      ffn_norm(read.norm(read.weight("post_attention_norm", "post_attention_layernorm"),
                         config.hidden_size)),
      ffn(read.feed_forward()) {}

Tensor Layer::run(Step& s, const Sublayers& sublayers, Tensor x) const {
  const Tensor in = s.project(s.rms_norm(x, sequence_norm), *sequence.in);
  const std::optional<Activations> mixed = sublayers.mix_tokens(s, in, sequence);
  if (!mixed) return x;
  s.add_projection(x, *mixed, *sequence.out);

  const auto add_ffn = [&](Tensor rows) {
    const Normed h = s.rms_norm(rows, ffn_norm);
    if (ffn.routed)
      sublayers.experts(s, h, ffn, rows, Write::kAdd);
    else
      s.add_projection(rows, s.gated_linear(h, *ffn.gate_up), *ffn.down);
  };
  x = s.needed_rows(x, add_ffn);
  add_ffn(x);
  return x;
}

}  // namespace tessera::qwen35
