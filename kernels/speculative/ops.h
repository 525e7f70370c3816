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
};

// out = [embedding_norm(embedding), hidden_norm(h)], where h is the hidden state of the position
// before: norm(x) within a span, the kept one for its first row, and zero before position 0.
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

}  // namespace tessera
