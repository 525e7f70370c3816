#include "text/streaming.h"

#include <algorithm>
#include <cstdint>
#include <utility>

namespace tessera {
namespace {

constexpr std::string_view kReplacement = "\uFFFD";

// Zero if no character starts with this byte.
size_t character_size(uint8_t lead) {
  if (lead < 0x80) return 1;
  if (lead < 0xC2 || lead > 0xF4) return 0;
  if (lead < 0xE0) return 2;
  return lead < 0xF0 ? 3 : 4;
}

// The second byte's range rules out overlong forms, surrogates and values past U+10FFFF.
bool continues(std::string_view start, uint8_t next) {
  if (next < 0x80 || next > 0xBF) return false;
  if (start.size() > 1) return true;
  switch (static_cast<uint8_t>(start[0])) {
    case 0xE0: return next >= 0xA0;
    case 0xED: return next < 0xA0;
    case 0xF0: return next >= 0x90;
    case 0xF4: return next < 0x90;
    default: return true;
  }
}

}  // namespace

std::string Utf8Assembler::push(std::string_view bytes) {
  std::string text;
  text.reserve(bytes.size());
  for (const char byte : bytes) {
    if (!held_.empty() && !continues(held_, byte)) text += finish();
    const size_t size = character_size(held_.empty() ? byte : held_[0]);
    if (size == 0) {
      text += kReplacement;
    } else if (held_.size() + 1 < size) {
      held_ += byte;
    } else {
      if (size > 1) text += std::exchange(held_, {});
      text += byte;
    }
  }
  return text;
}

std::string Utf8Assembler::finish() {
  return std::string(std::exchange(held_, {}).empty() ? "" : kReplacement);
}

std::string to_valid_utf8(std::string_view bytes) {
  Utf8Assembler assembler;
  std::string text = assembler.push(bytes);
  text += assembler.finish();
  return text;
}

size_t StopMatcher::Stop::extend(size_t length, char next) const {
  while (length > 0 && text[length] != next) length = border[length];
  return text[length] == next ? length + 1 : 0;
}

StopMatcher::StopMatcher(const std::vector<std::string>& stops) {
  for (const std::string& text : stops) {
    if (text.empty()) continue;
    Stop stop{text, std::vector<size_t>(text.size() + 1)};
    for (size_t i = 1; i < text.size(); ++i)
      stop.border[i + 1] = stop.extend(stop.border[i], text[i]);
    stops_.push_back(std::move(stop));
  }
}

std::string StopMatcher::push(std::string_view text) {
  if (stopped()) return {};
  for (const char byte : text) {
    held_ += byte;
    size_t complete = 0;
    for (Stop& stop : stops_) {
      stop.matched = stop.extend(stop.matched, byte);
      if (stop.matched == stop.text.size()) complete = std::max(complete, stop.matched);
    }
    if (complete > 0) {
      found_ = held_.substr(held_.size() - complete);
      held_.resize(held_.size() - complete);
      return std::exchange(held_, {});
    }
  }
  size_t undecided = 0;
  for (const Stop& stop : stops_) undecided = std::max(undecided, stop.matched);
  std::string released = held_.substr(0, held_.size() - undecided);
  held_.erase(0, released.size());
  return released;
}

std::string StopMatcher::finish() {
  for (Stop& stop : stops_) stop.matched = 0;
  return std::exchange(held_, {});
}

}  // namespace tessera
