// What speculative decoding needs besides the model's own ops and VerifyOp.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/device/types.h"

namespace tessera {

// Drafts that the host guessed without knowing how far the steps in flight would get.
struct Guess {
  const int32_t* position = nullptr;  // Of the sequence's last token.
  int first_position = 0;             // The least that it can be.
  const Token* text = nullptr;        // The tokens after first_position.
  int count = 0;
  Token* drafts = nullptr;
};

// For each guess, copies the `count` tokens of its text that follow *position to its drafts.
struct PlaceDraftsOp {
  static constexpr const char* kName = "place_drafts";
  const Guess* guesses = nullptr;
  int count = 0;
};

// An MTP head reads the hidden state of the token before each of its own, which an earlier pass may
// have computed. So a state slot keeps the last few: that of position p in row p % kKeptHidden.
inline constexpr int kKeptHidden = kMaxDrafts + 2;

constexpr size_t kept_hidden_bytes(int width) { return sizeof(float) * kKeptHidden * width; }

// Keeps rms_norm(x) for each span's last kKeptHidden - 1 rows in its state slot, and for the row
// before each checkpoint in the checkpoint's.
struct KeepHiddenOp {
  static constexpr const char* kName = "keep_hidden";
  Tensor x;
  Norm norm;
  const Batch& batch;
  StateLayer state;
  const int32_t* rows = nullptr;  // Optional: x has only these of the batch's rows.
  int shift = 0;                  // Each is kept as the state of so many positions later: 0 or -1.
};

// out = [embedding_norm(embedding), hidden_norm(h)], where h is the hidden state of the position
// before: norm(x) within a span, the kept one for its first row, and zero before position 0.
//
// With hyper-connections, h has several streams and `out` a row for each. `hidden_norm` then has
// weights for each stream, and `norm` has none.
struct MtpInputOp {
  static constexpr const char* kName = "mtp_input";
  Tensor embedding;
  Norm embedding_norm;
  Tensor x;  // Unused if every span has one token.
  Norm norm;
  Norm hidden_norm;
  const Batch& batch;
  StateLayer state;
  Tensor out;
};

// Writes rms_norm(x) to the columns of `out` from `first` on, which may be those of x.
struct CopyColumnsOp {
  static constexpr const char* kName = "copy_columns";
  Slice x;
  Norm norm;
  Tensor out;
  int first = 0;
};

// DFlash2's dynamic convolution along each span, before whose first row x counts as zero:
//   out[i] = sum over taps t of (base[t] + deltas[i][t]) * rms_norm(x[i - t])
struct BlockConvolutionOp {
  static constexpr const char* kName = "block_convolution";
  Tensor x;
  Norm norm;
  int taps = 0;
  const float* base = nullptr;  // [tap, column]
  Slice deltas;                 // [row, tap, group], for equal groups of consecutive columns.
  const Batch& batch;
  Tensor out;  // Not x.
  Write write = Write::kStore;
};

// x *= factors, value by value.
struct MultiplyOp {
  static constexpr const char* kName = "multiply";
  Tensor x;
  const float* factors = nullptr;
};

// The logit of a token that a drafter cannot propose. SampleOp needs it to be finite.
inline constexpr float kNeverDrafted = -1e9F;

// All of a row's logits but the `count` highest become kNeverDrafted. A tie goes to the lowest id.
struct KeepTopLogitsOp {
  static constexpr const char* kName = "keep_top_logits";
  Tensor logits;
  int count = 0;
};

// From a drafter's own vocabulary to its target's: out[r][t] = x[r][columns[t]], or kNeverDrafted
// where that column is negative.
struct MapVocabularyOp {
  static constexpr const char* kName = "map_vocabulary";
  Tensor x;
  const int32_t* columns = nullptr;
  Tensor out;
};

}  // namespace tessera
