// Placing the host's drafts, and an MTP head's input against float64.
#include <doctest/doctest.h>
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "kernels/speculative/ops.h"
#include "tests/kernels/harness.h"
#include "tests/kernels/inputs.h"

namespace tessera::test {
namespace {

using Floats = std::vector<float>;
using Doubles = std::vector<double>;

// Some tokens of the sequence, on a state slot. Those from `wrong` on are rejected drafts.
struct Piece {
  int position, tokens, state;
  std::vector<StateCheckpoint> checkpoints;
  int wrong = tokens;
};

// One sequence's hidden states and embeddings, through KeepHiddenOp and MtpInputOp.
class MtpInputs {
 public:
  // Without `normed`, x is kept as it is.
  MtpInputs(int width, bool normed) : width_(width) {
    if (!normed) norm_.clear();
  }

  void check(const std::vector<std::vector<Piece>>& passes) const {
    for_each_target(fmt::format("{} columns", width_), [&](Target& target) {
      const Array<uint8_t> states(target, kStates * stride());
      const auto batch = target.device().create_batch({1, 1, 64}, {kLength, kStates, kLength});
      for (const std::vector<Piece>& pass : passes)
        run(target, *batch, {states.data() + kGap, stride()}, pass);
      const std::vector<uint8_t> after = states.read();
      for (size_t start = 0; start < after.size(); start += stride())
        target.expect(std::count(&after[start], &after[start + kGap], 0xff) == kGap,
                      "wrote to another layer's state");
    });
  }

 private:
  static constexpr int kLength = 320, kStates = 4;
  static constexpr size_t kGap = 16;  // Another layer's share of each state slot.
  static constexpr float kEps = 1e-3F;

  size_t stride() const { return kGap + kept_hidden_bytes(width_); }

  std::span<const float> row_of(const Floats& all, int position) const {
    return std::span(all).subspan(static_cast<size_t>(position) * width_, width_);
  }

  template <class Row>
  static Doubles normed(const Row& row, const Floats& weight) {
    Doubles x(row.begin(), row.end());
    const double squares = std::inner_product(x.begin(), x.end(), x.begin(), 0.0);
    for (size_t i = 0; i < weight.size(); ++i)
      x[i] *= weight[i] / std::sqrt(squares / static_cast<double>(x.size()) + kEps);
    return x;
  }

  void expect_row(int position, size_t start, std::vector<Expected>& expected) const {
    const Doubles before =
        position > 0 ? normed(row_of(hidden_, position - 1), norm_) : Doubles(width_);
    for (const Doubles& half :
         {normed(row_of(embeddings_, position), embedding_norm_), normed(before, hidden_norm_)})
      for (const double value : half)
        expected.push_back({start++, value, {1e-5 * std::abs(value)}});
  }

  void run(Target& target, Batch& batch, StateLayer state, const std::vector<Piece>& pass) const {
    const std::vector<int32_t> pages(pages_for(kLength));
    std::vector<BatchSpan> spans;
    std::vector<Expected> expected;
    Floats hidden, embeddings;
    for (const Piece& piece : pass) {
      spans.push_back({piece.position, piece.tokens, pages, {}, piece.state, piece.checkpoints});
      for (int i = 0; i < piece.tokens; ++i) {
        const int position = i < piece.wrong ? piece.position + i : i;
        if (i < piece.wrong) expect_row(position, 2 * hidden.size(), expected);
        std::ranges::copy(row_of(hidden_, position), std::back_inserter(hidden));
        std::ranges::copy(row_of(embeddings_, position), std::back_inserter(embeddings));
      }
    }
    const TestTensor x(target, hidden, width_), embedding(target, embeddings, width_);
    const TestTensor out(target, Tensor(x).rows, 2 * width_);
    const Array norm(target, norm_), of_embedding(target, embedding_norm_),
        of_hidden(target, hidden_norm_);
    batch.assign(spans);
    target.device().run(MtpInputOp{embedding,
                                   {of_embedding.data(), kEps},
                                   Tensor(x).rows > std::ssize(pass) ? x : Tensor{},
                                   {norm.data(), kEps},
                                   {of_hidden.data(), kEps},
                                   batch,
                                   state,
                                   out});
    target.device().run(KeepHiddenOp{x, {norm.data(), kEps}, batch, state});
    target.expect_close(fmt::format("inputs after {}", pass[0].position), out.read(), 2 * width_,
                        expected, kF32);
  }

  int width_;
  Random random_{11};
  Floats hidden_ = random_.activations(kLength, width_);
  Floats embeddings_ = random_.activations(kLength, width_);
  Floats norm_ = random_.normals(width_);
  Floats embedding_norm_ = random_.normals(width_);
  Floats hidden_norm_ = random_.normals(width_);
};

TEST_SUITE_BEGIN("speculative");

TEST_CASE("speculative: an MTP head reads the hidden state of the token before") {
  for (const auto& [width, normed] : {std::pair{32, true}, {96, false}, {5120, true}}) {
    std::vector<std::vector<Piece>> passes = {{{0, 1, 3}, {0, 127, 0}},
                                              {{127, 140, 0, {{128, 1}, {256, 2}}}, {1, 1, 3}},
                                              {{128, 1, 1}, {256, 1, 2}, {267, 1, 0}}};
    for (int accepted = 0, position = 2; accepted <= kMaxDrafts; position += ++accepted)
      passes.push_back({{position, kMaxDrafts + 1, 3, {}, 1 + accepted}});
    MtpInputs(width, normed).check(passes);
  }
}

TEST_CASE("speculative: a guess's drafts follow the position on the device") {
  constexpr int kGuesses = kMaxDrafts + 1, kStride = kMaxDrafts + 1;
  std::vector<Token> text(64);
  std::iota(text.begin(), text.end(), 1000);
  std::vector<int32_t> positions;
  std::vector<Token> expected(size_t{kGuesses} * kStride, -1);
  for (int count = 0; count < kGuesses; ++count) {
    positions.push_back(100 * count + count % 5);
    std::iota(&expected[count * kStride], &expected[count * kStride + count],
              1000 + count + count % 5);
  }
  for_each_target("every count", [&](Target& target) {
    const Array on_device(target, text), known(target, positions);
    const Array<Token> drafts(target, expected.size());
    std::vector<Guess> guesses;
    guesses.reserve(kGuesses);
    for (int count = 0; count < kGuesses; ++count)
      guesses.push_back({known.data() + count, 100 * count, on_device.data() + count, count,
                         drafts.data() + count * kStride});
    const Array all(target, guesses);
    target.device().run(PlaceDraftsOp{nullptr, 0});
    target.device().run(PlaceDraftsOp{all.data(), kGuesses});
    target.expect(drafts.read() == expected, "wrong drafts");
  });
}

TEST_SUITE_END();

}  // namespace
}  // namespace tessera::test
