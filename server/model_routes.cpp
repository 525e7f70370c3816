#include "server/model_routes.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "text/streaming.h"

namespace tessera {
namespace {

// Text if the token is UTF-8 by itself, or else its bytes.
Json piece(std::string_view bytes) {
  if (to_valid_utf8(bytes) == bytes) return bytes;
  return std::vector<uint8_t>(bytes.begin(), bytes.end());
}

}  // namespace

std::string describe_model(const ServedModel& model) {
  return dump({{"id", model.name},
               {"object", "model"},
               {"created", model.created},
               {"owned_by", "tessera"},
               {"max_model_len", model.engine.limits().context}});
}

std::string list_models(const ServedModel& model) {
  return fmt::format(R"({{"object":"list","data":[{}]}})", describe_model(model));
}

std::string tokenize(const Field& body, const ServedModel& model) {
  const bool with_pieces = body["with_pieces"].flag(false);
  const EncodeOptions options{.add_special = body["add_special"].flag(false),
                              .parse_special = body["parse_special"].flag(true)};
  // Written directly: as a tree, millions of pieces would take gigabytes.
  std::string list;
  for (const Token token : model.tokenizer.encode(body["content"].text(), options)) {
    if (!list.empty()) list += ',';
    list += with_pieces ? fmt::format(R"({{"id":{},"piece":{}}})", token,
                                      dump(piece(model.tokenizer.bytes(token))))
                        : std::to_string(token);
  }
  return fmt::format(R"({{"tokens":[{}]}})", list);
}

std::string detokenize(const Field& body, const ServedModel& model) {
  return dump({{"content", model.tokenizer.decode(body["tokens"].tokens(model.vocab()))}});
}

}  // namespace tessera
