#include "server/api/chat/image_file.h"

#include <fmt/format.h>
#include <openssl/evp.h>

#include <nlohmann/json.hpp>
#include <optional>
#include <utility>

#include "media/decode/decode.h"
#include "server/http/hosts.h"
#include "server/limits.h"
#include "text/reply/white_space.h"

namespace tessera {
namespace {

std::optional<std::string> from_plain_base64(std::string_view text) {
  if (text.size() % 4 != 0 || text != trim_space(text)) return std::nullopt;
  std::string bytes(text.size() / 4 * 3, '\0');
  const int size =
      EVP_DecodeBlock(reinterpret_cast<uint8_t*>(bytes.data()),
                      reinterpret_cast<const uint8_t*>(text.data()), static_cast<int>(text.size()));
  if (std::cmp_not_equal(size, bytes.size())) return std::nullopt;
  bytes.resize(text.substr(0, text.find('=')).size() * 3 / 4);
  return bytes;
}

// Also with line breaks, in the alphabet for URLs, or without padding.
std::optional<std::string> from_base64(std::string_view text) {
  if (std::optional<std::string> bytes = from_plain_base64(text)) return bytes;
  std::string plain;
  for (const char c : text)
    if (static_cast<uint8_t>(c) > ' ') plain += c == '-' ? '+' : c == '_' ? '/' : c;
  plain.append((4 - plain.size() % 4) % 4, '=');
  return from_plain_base64(plain);
}

[[noreturn]] void ask_for_data(const Field& part) {
  part.refuse(
      "must hold the image's data in base64, such as data:image/png;base64,iVBOR...: this server "
      "fetches no URL, opens no path and stores no files",
      "invalid_image_url");
}

// Absent if the part only refers to its image.
Field find_data(const Field& part) {
  if (const Field url = part["image_url"]) return url.json().is_object() ? url["url"] : url;
  if (const Field source = part["source"]) return source[source["url"] ? "url" : "data"];
  return part["data"];  // As a tool of MCP gives it.
}

}  // namespace

bool is_image_type(std::string_view type) {
  return type == "image_url" || type == "input_image" || type == "image" ||
         type == "computer_screenshot";
}

std::string read_image_file(const Field& part) {
  const Field data = find_data(part);
  if (!data) ask_for_data(part);
  std::string_view text = trim_space(data.text());
  const bool is_data_url = lower_case(text.substr(0, 5)) == "data:";
  if (is_data_url) text.remove_prefix(text.find(',') + 1);
  std::optional<std::string> file = from_base64(text);
  if (!is_data_url && part["image_url"] && !(file && looks_like_image(*file))) ask_for_data(part);
  if (!file && !is_data_url && text.find("://") != std::string_view::npos) ask_for_data(part);
  if (!file) part.refuse("has data that is not base64", "invalid_base64");
  if (file->size() > kMaxImageBytes)
    part.refuse(fmt::format("is over an image's limit of {} MiB", kMaxImageBytes >> 20),
                "image_too_large");
  return std::move(*file);
}

}  // namespace tessera
