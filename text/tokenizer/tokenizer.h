// Text to tokens and back, as Hugging Face's `tokenizers` does it for BPE, WordPiece and Unigram.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "text/marked_text.h"
#include "text/tokenizer/vocabulary.h"

namespace tessera {

struct TextTooLong : std::length_error {
  TextTooLong() : std::length_error("the text has too many tokens") {}
};

struct EncodeOptions {
  // Add the BOS and EOS that the model asks for, unless the text already has them there.
  bool add_special = false;
  // Whether a control token's spelling is that token, or ordinary text.
  bool parse_special = true;
  // The text follows other text, so a SentencePiece model puts no space in front.
  bool continues = false;
  // Throw TextTooLong, and spare the rest of the work, once the text is known to have more tokens.
  size_t give_up_above = SIZE_MAX;
};

// Immutable: any number of threads may share one, and copies are cheap.
//
//   const Tokenizer tokenizer(vocabulary_from_gguf(metadata));
class Tokenizer {
 public:
  explicit Tokenizer(Vocabulary vocabulary);  // Throws TokenizerError.

  // Invalid UTF-8 is read as U+FFFD.
  std::vector<Token> encode(std::string_view text, EncodeOptions options = {}) const;
  // Control tokens come only from unmarked bytes. Adds no BOS or EOS.
  std::vector<Token> encode(const MarkedText& text, size_t give_up_above = SIZE_MAX) const;
  // The same for what a chat template printed, with BOS if the model needs it and it is not there.
  std::vector<Token> encode_chat(const MarkedText& prompt, size_t give_up_above = SIZE_MAX) const;
  // What a cross-encoder reads, from two texts' tokens without BOS and EOS.
  std::vector<Token> join_pair(std::span<const Token> first, std::span<const Token> second) const;

  // A whole text, as valid UTF-8, less the space that a SentencePiece model puts in front.
  // To continue a text, feed `bytes` to a Utf8Assembler instead.
  std::string decode(std::span<const Token> tokens, bool keep_control = true) const;

  // What a token adds to a text, perhaps part of a character; for a control token, its spelling.
  // Empty for an unused id or one out of range: models pad their vocabularies.
  std::string_view bytes(Token token) const;
  bool is_control(Token token) const;

  // The tokens that end a reply, in ascending order.
  const std::vector<Token>& end_tokens() const;
  bool ends_generation(Token token) const;

  // The tokens that the model's makers ban from its replies, in ascending order.
  const std::vector<Token>& suppressed_tokens() const;
  // Nothing for a model that cannot fill in the middle.
  std::optional<InfillTokens> infill() const;

  int size() const;
  std::optional<Token> bos() const;
  std::optional<Token> eos() const;

 private:
  class Pipeline;
  std::shared_ptr<const Pipeline> pipeline_;
};

}  // namespace tessera
