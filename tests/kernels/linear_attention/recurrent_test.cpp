// ShortConvOp and MambaOp against float64, through chunks, checkpoints and rejected drafts.
#include <doctest/doctest.h>
#include <fmt/format.h>

#include <cmath>
#include <numeric>

#include "tests/kernels/harness.h"
#include "tests/kernels/inputs.h"

namespace tessera::test {
namespace {

constexpr int kTokens = 170;

using Doubles = std::vector<double>;

double silu(double x) { return x / (1 + std::exp(-x)); }

// One sequence's inputs, and an op over them.
struct Mixer {
  int cols, width;  // Of the inputs, and of the results.
  size_t state_bytes, log_bytes;
  std::vector<float> inputs;
  Doubles results;
  std::function<void(Target&, Tensor, StateLayer, const Batch&, Activations)> run;

  double input(int token, int col) const {
    return token < 0 ? 0 : inputs[static_cast<size_t>(token) * cols + col];
  }
};

Mixer short_conv(int width) {
  Random random(width);
  Mixer m{3 * width, width, short_conv_state_bytes(width), short_conv_log_bytes(width),
          random.normals(size_t{3} * width * kTokens)};
  const std::vector<float> taps = random.normals(static_cast<size_t>(width) * kShortConvTaps);
  for (int token = 0; token < kTokens; ++token)
    for (int col = 0; col < width; ++col) {
      double sum = 0;
      for (int tap = 0, from = token + 1 - kShortConvTaps; tap < kShortConvTaps; ++tap, ++from)
        sum +=
            taps[col * kShortConvTaps + tap] * m.input(from, col) * m.input(from, 2 * width + col);
      m.results.push_back(m.input(token, width + col) * sum);
    }
  m.run = [taps](Target& target, Tensor x, StateLayer state, const Batch& batch, Activations out) {
    const Array kernel(target, taps);
    target.device().run(ShortConvOp{x, kernel.data(), state, batch, out});
    target.device().synchronize();
  };
  return m;
}

struct MambaWeights {
  static constexpr float kEps = 0.05F;

  MambaShape shape;
  std::vector<float> conv, conv_bias, step_bias, decay_rate, skip, norm;

  // Advances S, and gives the token's result.
  Doubles solve(const Mixer& m, int token, Doubles& memory) const {
    const int width = shape.width(), group_width = width / shape.groups;
    Doubles u(shape.conv_width()), y(width), squares(shape.groups);
    for (int col = 0; col < shape.conv_width(); ++col) {
      double sum = conv_bias[col];
      for (int tap = 0; tap < kMambaTaps; ++tap)
        sum += conv[col * kMambaTaps + tap] * m.input(token + 1 - kMambaTaps + tap, width + col);
      u[col] = silu(sum);
    }
    for (int col = 0; col < width; ++col) {
      const int head = col / shape.head_size, group = col / group_width;
      const double step =
          std::log1p(std::exp(m.input(token, width + shape.conv_width() + head) + step_bias[head]));
      const double decay = std::exp(decay_rate[head] * step);
      for (int i = 0; i < kMambaStateSize; ++i) {
        double& s = memory[col * kMambaStateSize + i];
        s = decay * s + step * u[col] * u[width + group * kMambaStateSize + i];
        y[col] += s * u[width + (shape.groups + group) * kMambaStateSize + i];
      }
      y[col] = (y[col] + skip[head] * u[col]) * silu(m.input(token, col));
      squares[group] += y[col] * y[col];
    }
    for (int col = 0; col < width; ++col)
      y[col] *= norm[col] / std::sqrt(squares[col / group_width] / group_width + kEps);
    return y;
  }

  void operator()(Target& target, Tensor x, StateLayer state, const Batch& batch,
                  Activations out) const {
    const Array a(target, conv), b(target, conv_bias), c(target, step_bias), d(target, decay_rate),
        e(target, skip), f(target, norm);
    const TestTensor workspace(target, x.rows, shape.workspace_width());
    const Mamba layer{shape, a.data(), b.data(), c.data(), d.data(), e.data(), {f.data(), kEps}};
    target.device().run(MambaOp{layer, x, state, batch, workspace, out});
    workspace.read();  // It waits, and checks the guard.
  }
};

Mixer mamba(MambaShape shape) {
  Random random(shape.heads);
  const int cols = shape.width() + shape.conv_width() + shape.heads;
  Mixer m{cols, shape.width(), shape.state_bytes(), shape.log_bytes(),
          random.normals(static_cast<size_t>(cols) * kTokens)};
  MambaWeights w{shape,
                 random.normals(static_cast<size_t>(shape.conv_width()) * kMambaTaps, 0.5F),
                 random.normals(shape.conv_width(), 0.5F),
                 random.normals(shape.heads),
                 random.normals(shape.heads, 0.3F),
                 random.normals(shape.heads),
                 random.normals(shape.width())};
  for (float& rate : w.decay_rate) rate = -std::abs(rate);
  Doubles memory(static_cast<size_t>(shape.width()) * kMambaStateSize);
  for (int token = 0; token < kTokens; ++token)
    std::ranges::copy(w.solve(m, token, memory), std::back_inserter(m.results));
  m.run = w;
  return m;
}

// Two sequences of the same tokens. The state and the log start as NaN.
class Sequences {
 public:
  Sequences(Target& target, const Mixer& mixer)
      : target_(target),
        mixer_(mixer),
        state_(target, kStates * mixer.state_bytes / sizeof(float)),
        log_(target, 2 * kMaxDrafts * mixer.log_bytes / sizeof(float)),
        accepted_(target, std::vector<int32_t>{0, 1, 2, 3}),
        batch_(target.device().create_batch({1, 1, 64}, {2 * kTokens, 2, kTokens, 16})) {}

  // The last `wrong` tokens of each span are other than the sequence's. `accepted` counts the
  // drafts of the last step that were right. Returns the results of the right tokens.
  std::vector<float> step(Phase phase, std::vector<BatchSpan> spans, int wrong = 0,
                          std::optional<int> accepted = {}) {
    std::vector<float> inputs;
    std::vector<Expected> expected;
    for (BatchSpan& span : spans) {
      span.pages = pages_;
      if (accepted) span.accepted = accepted_.data() + *accepted;
      for (int token = span.position; token < span.max_length(); ++token) {
        const bool right = token < span.max_length() - wrong;
        if (right) expect_row(token, inputs.size() / mixer_.cols, expected);
        for (int col = 0; col < mixer_.cols; ++col)
          inputs.push_back(static_cast<float>(mixer_.input(token, col)) + (right ? 0.0F : 1.0F));
      }
    }
    const TestTensor x(target_, inputs, mixer_.cols);
    const TestActivations out(target_, Tensor(x).rows, mixer_.width);
    target_.begin(fmt::format("width {}, from {}", mixer_.width, spans.front().position));
    target_.set_phase(phase);
    batch_->assign(spans);
    mixer_.run(target_, x,
               {state_.data(), mixer_.state_bytes, log_.data(), kMaxDrafts * mixer_.log_bytes},
               *batch_, out);
    std::vector<float> got = out.read();
    target_.expect_close("results", got, mixer_.width, expected,
                         target_.promise().activation_precision);
    return got;
  }

 private:
  static constexpr size_t kStates = 3;

  void expect_row(size_t token, size_t row, std::vector<Expected>& expected) const {
    const std::span values(&mixer_.results[token * mixer_.width], mixer_.width);
    const double size = std::sqrt(
        std::inner_product(values.begin(), values.end(), values.begin(), 0.0) / mixer_.width);
    for (size_t col = 0; col < values.size(); ++col) {
      const double error = 5e-5 * (size + std::abs(values[col]));
      expected.push_back({row * mixer_.width + col,
                          values[col],
                          {error, error + 0x1p-11 * std::abs(values[col])}});
    }
  }

  Target& target_;
  const Mixer& mixer_;
  Array<float> state_, log_;
  Array<int32_t> accepted_;
  std::unique_ptr<Batch> batch_;
  std::vector<int32_t> pages_ = std::vector<int32_t>(pages_for(kTokens));
};

void check(const Mixer& mixer, const std::set<std::string>& mamba_kernels = {}) {
  using enum Phase;
  const std::array checkpoints{StateCheckpoint{kCheckpointTokens, 2}};
  for_each_target("", [&](Target& target) {
    Sequences sequences(target, mixer);
    sequences.step(kPrefill, {{.position = 0, .tokens = 1, .state = 0},
                              {.position = 0, .tokens = 32, .state = 1}});
    const std::vector<float> whole = sequences.step(
        kPrefill, {{.position = 1, .tokens = 2, .state = 0},
                   {.position = 32, .tokens = 118, .state = 1, .checkpoints = checkpoints}});
    const std::vector<float> resumed =
        sequences.step(kPrefill, {{.position = kCheckpointTokens, .tokens = 22, .state = 2}});
    target.expect(same_bits(resumed, {whole.end() - std::ssize(resumed), whole.end()}),
                  "a checkpoint gave other bits");
    if (target.promise().gpu) target.expect_kernels("mamba", mamba_kernels);

    // Of three drafts, 1, 3, 0 and then 2 are accepted.
    std::optional<int> accepted;
    int done = 0;
    for (const int right : {1, 3, 0, 2}) {
      sequences.step(kDecode,
                     {{.position = 3 + done, .tokens = 4, .state = 0, .drafts = 3},
                      {.position = 150 + done, .tokens = 4, .state = 1, .drafts = 3}},
                     3 - right, accepted);
      accepted = right;
      done += 1 + right;
    }
    const std::vector<float> drafted = sequences.step(
        kDecode, {{.position = 150 + done, .tokens = 1, .state = 1, .slot = 1}}, 0, accepted);
    std::vector<float> plain;
    for (int position = 150; position <= 150 + done; ++position)
      plain = sequences.step(kDecode, {{.position = position, .tokens = 1, .state = 2}});
    target.expect(same_bits(drafted, plain), "drafts changed a later token's bits");
  });
}

TEST_CASE("a short convolution matches float64" * doctest::test_suite("quick")) {
  for (const int width : {36, 2048}) check(short_conv(width));
}

TEST_CASE("Mamba-2 matches float64" * doctest::test_suite("quick")) {
  check(mamba({3, 12, 1}));
  for (const MambaShape shape : {MambaShape{8, 64, 4}, MambaShape{8, 12, 1}})
    check(mamba(shape), {"mamba/prefill"});
}

}  // namespace
}  // namespace tessera::test
