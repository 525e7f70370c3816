// All that defines a tokenizer, as plain data, and its readers for the two model formats.
#pragma once

#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

namespace tessera {

using Token = int32_t;

// A damaged or unsupported tokenizer. The message names the part at fault.
struct TokenizerError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A token that is cut out of the text before any merging.
struct AddedToken {
  Token id = 0;
  bool control = false;      // It structures a prompt, so a client's text must not produce it.
  bool lstrip = false;       // It swallows white space on its left.
  bool rstrip = false;       // And on its right.
  bool single_word = false;  // It does not match inside a word.
  bool normalized = false;   // It is looked for after normalisation rather than before.
};

enum class Alphabet : uint8_t {
  Bytes,       // GPT-2's: one printable character stands for each byte.
  Characters,  // SentencePiece's: U+2581 stands for a space, and <0xNN> for a byte.
};

// Which stretches of text between added tokens get a space in front.
enum class SpacePrefix : uint8_t { Never, Always, IfMissing, FirstIfMissing };

// A prompt to fill in the middle of a text is: prefix, what comes before, suffix, what comes after,
// middle.
struct InfillTokens {
  Token prefix;
  Token suffix;
  Token middle;
};

enum class Algorithm : uint8_t { Bpe, WordPiece, Unigram };

// Changes to a text, in the order that they are made.
struct Normalization {
  std::string charsmap;  // See Charsmap.
  bool drop_controls = false;
  bool isolate_ideographs = false;
  bool strip_accents = false;
  bool lowercase = false;
  bool strip_left = false, strip_right = false;
  bool plain_spaces = false;  // With the next: all white space counts as spaces.
  bool collapse_spaces = false;
};

struct Vocabulary {
  Algorithm algorithm = Algorithm::Bpe;
  Alphabet alphabet = Alphabet::Bytes;
  std::vector<std::string> tokens;  // Spellings by id; empty for an unused id.
  std::vector<AddedToken> added;

  // Pairs to merge, best first. Without any, two tokens merge if they spell a third, and the one
  // with the highest score wins. Unigram's scores are log probabilities.
  std::vector<std::pair<std::string, std::string>> merges;
  std::vector<float> scores;
  bool ignore_merges = false;   // A word that is in the vocabulary is taken whole.
  bool whole_newlines = false;  // The same, for runs of newlines alone.
  size_t longest_word = 100;    // In characters. To WordPiece, a longer one is unknown.

  bool nfc = false;
  Normalization normalization;
  SpacePrefix space_prefix = SpacePrefix::Never;
  // Regular expressions. Each cuts the pieces that the one before left; nothing is dropped.
  std::vector<std::string> splits;

  // A character that has no token becomes its bytes, else `unknown`, else nothing.
  bool byte_fallback = false;
  std::optional<Token> unknown;
  bool fuse_unknown = false;

  std::optional<Token> bos;
  std::optional<Token> eos;
  bool add_bos = false;
  bool add_bos_to_chats = false;  // Even if the chat template does not print it.
  bool add_eos = false;
  int pair_separators = 1;        // So many EOS tokens come between the two texts of a pair.
  std::vector<Token> end_tokens;  // What ends a reply, beside `eos`.
  std::vector<Token> suppressed;  // What the model must never write.
  std::optional<InfillTokens> infill;
};

// `metadata` is one flat object, keyed by GGUF key.
Vocabulary vocabulary_from_gguf(const nlohmann::json& metadata);

// The parsed JSON files of those names. Pass null for any but the first that the model lacks.
Vocabulary vocabulary_from_hugging_face(const nlohmann::json& tokenizer,
                                        const nlohmann::json& tokenizer_config,
                                        const nlohmann::json& generation_config,
                                        const nlohmann::json& config);

}  // namespace tessera
