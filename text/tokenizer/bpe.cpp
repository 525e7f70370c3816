#include "text/tokenizer/bpe.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <functional>
#include <queue>
#include <utility>

#include "text/unicode.h"

namespace tessera {
namespace {

// Where a tokenizer splits nothing, as SentencePiece's, a whole prompt is one word.
constexpr size_t kLongWordBytes = 256;

// Printable Latin-1 bytes stand for themselves, and the other 68 take the codes from 256 up.
struct ByteAlphabet {
  std::array<std::string, 256> spelling;
  std::array<int, 256 + 68> byte{};  // By code; -1 for one outside the alphabet.

  ByteAlphabet() {
    byte.fill(-1);
    for (int value = 0, spare = 256; value < 256; ++value) {
      const bool printable = (value > ' ' && value <= '~') || (value > 0xA0 && value != 0xAD);
      const int code = printable ? value : spare++;
      spelling[value] = to_utf8(code);
      byte[code] = value;
    }
  }
};

const ByteAlphabet& byte_alphabet() {
  static const ByteAlphabet alphabet;
  return alphabet;
}

std::string to_byte_alphabet(std::string_view bytes) {
  std::string spelling;
  for (const uint8_t byte : bytes) spelling += byte_alphabet().spelling[byte];
  return spelling;
}

std::string from_byte_alphabet(std::string_view spelling) {
  const auto& table = byte_alphabet().byte;
  std::string bytes;
  for (std::string_view rest = spelling; !rest.empty();) {
    const auto [code, size] = first_character(rest);
    if (code >= table.size() || table[code] < 0) return std::string(spelling);
    bytes += static_cast<char>(table[code]);
    rest.remove_prefix(size);
  }
  return bytes;
}

std::string from_character_alphabet(std::string_view spelling) {
  if (spelling.size() == 6 && spelling.starts_with("<0x") && spelling.ends_with('>')) {
    uint8_t byte = 0;
    if (std::from_chars(&spelling[3], &spelling[5], byte, 16).ptr == &spelling[5])
      return {static_cast<char>(byte)};
  }
  std::string bytes;
  while (!spelling.empty()) {
    const bool space = spelling.starts_with(kSpaceMark);
    bytes += space ? ' ' : spelling[0];
    spelling.remove_prefix(space ? kSpaceMark.size() : 1);
  }
  return bytes;
}

uint64_t pair_key(Token left, Token right) {
  return static_cast<uint64_t>(left) << 32 | static_cast<uint32_t>(right);
}

// Adjacent pairs that could merge: the best rank comes out first, and the leftmost among equals.
// Pairs of one rank that arrive from left to right queue behind one another, and only the head
// of that queue is in the heap. A long repetitive word therefore keeps the heap tiny.
class Candidates {
 public:
  struct Candidate {
    uint64_t pair;  // It is stale once other tokens stand there.
    int32_t rank;
    int left;
    Token result;
    int follower = kNobody;
  };

  explicit Candidates(size_t expected) {
    all_.reserve(expected);
    tails_.fill(kNobody);
  }

  bool empty() const { return heap_.empty(); }

  void push(const Candidate& candidate) {
    const int index = static_cast<int>(all_.size());
    all_.push_back(candidate);
    const int tail = std::exchange(tail_for(candidate), index);
    if (tail != kNobody && all_[tail].rank == candidate.rank && all_[tail].left <= candidate.left) {
      all_[tail].follower = index;
    } else {
      enter(index);
    }
  }

  Candidate pop() {
    const int index = heap_.top().second;
    heap_.pop();
    const Candidate& best = all_[index];
    if (tail_for(best) == index) tail_for(best) = kNobody;
    if (best.follower != kNobody) enter(best.follower);
    return best;
  }

 private:
  static constexpr int kNobody = -1;
  using Entry = std::pair<uint64_t, int>;  // Rank and position, then an index into `all_`.

  int& tail_for(const Candidate& candidate) { return tails_[candidate.rank % tails_.size()]; }
  void enter(int index) { heap_.emplace(pair_key(all_[index].rank, all_[index].left), index); }

  std::vector<Candidate> all_;
  std::priority_queue<Entry, std::vector<Entry>, std::greater<>> heap_;
  std::array<int, 61>
      tails_{};  // The latest arrival of each rank; a collision only starts a queue.
};

}  // namespace

std::string spelled_bytes(std::string_view spelling, Alphabet alphabet) {
  return alphabet == Alphabet::Bytes ? from_byte_alphabet(spelling)
                                     : from_character_alphabet(spelling);
}

Bpe::Bpe(const Vocabulary& vocabulary) : vocabulary_(vocabulary) {
  ids_.reserve(vocabulary.tokens.size());
  // Backwards, so that the first of two equal spellings wins.
  for (auto id = static_cast<Token>(vocabulary.tokens.size()); id-- > 0;)
    ids_.assign(vocabulary.tokens[id], id);
  for (const AddedToken& token : vocabulary.added)
    if (token.control && find(vocabulary.tokens[token.id]) == token.id)
      ids_.assign(vocabulary.tokens[token.id], kNone);

  for (const std::string& spelling : vocabulary.tokens) {
    const bool bytes = vocabulary.alphabet == Alphabet::Bytes;
    if (spelling.size() > longest_token_)
      longest_token_ =
          std::max(longest_token_, (bytes ? from_byte_alphabet(spelling) : spelling).size());
  }

  byte_tokens_.fill(kNone);
  for (int byte = 0; byte < 256; ++byte) {
    if (vocabulary.alphabet == Alphabet::Bytes) {
      byte_tokens_[byte] = find(byte_alphabet().spelling[byte]);
    } else if (vocabulary.byte_fallback) {
      byte_tokens_[byte] = find(fmt::format("<0x{:02X}>", byte));
    }
  }

  if (vocabulary.scores.empty() || !vocabulary.merges.empty()) {
    index_merges();
  } else {
    derive_merges_from_scores();
  }
}

Token Bpe::find(std::string_view spelling) const {
  const Token* id = ids_.find(spelling);
  return id != nullptr ? *id : kNone;
}

size_t Bpe::seam(Token left, Token right) const {
  const std::string& before = vocabulary_.tokens[left];
  const uint8_t last = before.empty() ? 0 : before.back();
  return last * 256 + static_cast<uint8_t>(vocabulary_.tokens[right][0]);
}

void Bpe::add_merge(Token left, Token right, Merge merge) {
  if (left == kNone || right == kNone || merge.result == kNone) return;
  merges_.assign(pair_key(left, right), merge);
  seams_.set(seam(left, right));
}

void Bpe::index_merges() {
  merges_.reserve(vocabulary_.merges.size());
  int32_t rank = 0;
  for (const auto& [left, right] : vocabulary_.merges) {
    const auto id = [&, &l = left, &r = right](std::string_view spelling) {
      if (const Token* found = ids_.find(spelling)) return *found;
      throw TokenizerError(
          fmt::format("the tokenizer merges {:?} and {:?}, but has no token {:?}", l, r, spelling));
    };
    const Token first = id(left);
    const Token second = id(right);
    add_merge(first, second, {rank++, id(left + right)});
  }
}

void Bpe::derive_merges_from_scores() {
  const std::vector<float>& scores = vocabulary_.scores;
  std::vector<float> best_first = scores;
  std::sort(best_first.begin(), best_first.end(), std::greater());
  // Files converted from tokenizer.json hold one dummy score; their ids are in order of merging.
  const bool dummy = best_first.front() == best_first.back();

  for (Token id = 0; id < std::ssize(vocabulary_.tokens); ++id) {
    const std::string_view spelling = vocabulary_.tokens[id];
    if (find(spelling) != id) continue;
    const auto place =
        std::lower_bound(best_first.begin(), best_first.end(), scores[id], std::greater());
    const int32_t rank = dummy ? id : static_cast<int32_t>(place - best_first.begin());
    for (size_t cut = 1; cut < spelling.size(); ++cut) {
      const Token left = find(spelling.substr(0, cut));
      const Token right = left == kNone ? kNone : find(spelling.substr(cut));
      add_merge(left, right, {rank, id});
    }
  }
}

bool Bpe::encode(std::string_view word, std::vector<Token>& tokens, size_t most) const {
  if (word.empty()) return true;
  if (vocabulary_.ignore_merges || (vocabulary_.whole_newlines && word.starts_with('\n'))) {
    const Token whole =
        vocabulary_.alphabet == Alphabet::Bytes ? find(to_byte_alphabet(word)) : find(word);
    if (whole != kNone) {
      tokens.push_back(whole);
      return tokens.size() <= most;
    }
  }
  if (word.size() > kLongWordBytes) return encode_in_parts(word, tokens, most);
  const size_t first = tokens.size();
  append_symbols(word, tokens);
  merge(tokens, first);
  return tokens.size() <= most;
}

// What lies between two seams that no merge joins can be merged by itself.
bool Bpe::encode_in_parts(std::string_view word, std::vector<Token>& tokens, size_t most) const {
  std::vector<Token> symbols;
  append_symbols(word, symbols);
  for (std::span<const Token> rest = symbols; !rest.empty();) {
    size_t size = 1;
    while (size < rest.size() && seams_[seam(rest[size - 1], rest[size])]) ++size;
    const std::span<const Token> part = rest.first(size);
    const size_t first = tokens.size();
    if (first + size > most && size > kLongWordBytes && first + fewest_tokens(part) > most)
      return false;
    tokens.insert(tokens.end(), part.begin(), part.end());
    merge(tokens, first);
    if (tokens.size() > most) return false;
    rest = rest.subspan(size);
  }
  return true;
}

// The symbols can only merge into tokens that are spelled with their bytes.
size_t Bpe::fewest_tokens(std::span<const Token> symbols) const {
  std::array<bool, 256> present{};
  size_t bytes = 0;
  for (const Token symbol : symbols) {
    bytes += vocabulary_.tokens[symbol].size();
    for (const uint8_t byte : vocabulary_.tokens[symbol]) present[byte] = true;
  }
  size_t longest = 1;
  for (const std::string& spelling : vocabulary_.tokens)
    if (spelling.size() > longest &&
        std::ranges::all_of(spelling, [&](uint8_t byte) { return present[byte]; }))
      longest = spelling.size();
  return bytes / longest;
}

size_t Bpe::covered_bytes(std::string_view text) const {
  const auto has_token = [&](uint8_t byte) { return byte_tokens_[byte] != kNone; };
  if (vocabulary_.alphabet == Alphabet::Bytes) return std::ranges::count_if(text, has_token);
  size_t covered = 0;
  while (!text.empty()) {
    const std::string_view unit = text.substr(0, first_character(text).size);
    text.remove_prefix(unit.size());
    if (std::ranges::all_of(unit, has_token) || find(unit) != kNone) covered += unit.size();
  }
  return covered;
}

void Bpe::append_symbols(std::string_view word, std::vector<Token>& symbols) const {
  const bool characters = vocabulary_.alphabet == Alphabet::Characters;
  const auto has_token = [&](uint8_t byte) { return byte_tokens_[byte] != kNone; };
  bool after_unknown = false;
  while (!word.empty()) {
    const std::string_view unit = word.substr(0, characters ? first_character(word).size : 1);
    word.remove_prefix(unit.size());
    const bool fuse = std::exchange(after_unknown, false) && vocabulary_.fuse_unknown;
    if (const Token id = characters ? find(unit) : kNone; id != kNone) {
      symbols.push_back(id);
    } else if (std::all_of(unit.begin(), unit.end(), has_token)) {
      for (const uint8_t byte : unit) symbols.push_back(byte_tokens_[byte]);
    } else if (vocabulary_.unknown) {
      if (!fuse) symbols.push_back(*vocabulary_.unknown);
      after_unknown = true;
    }
  }
}

// Merges symbols[first..] in place, keeping those that remain in a linked list.
void Bpe::merge(std::vector<Token>& symbols, size_t first) const {
  const int count = static_cast<int>(symbols.size() - first);
  if (count < 2) return;
  Token* const symbol = &symbols[first];

  struct Link {
    int previous;
    int next;
  };
  std::vector<Link> links(count);
  Candidates candidates(2 * links.size());
  const auto pair_at = [&](int left) {
    const int right = links[left].next;
    return pair_key(symbol[left], right < count ? symbol[right] : kNone);
  };
  const auto consider = [&](int left) {
    const uint64_t pair = pair_at(left);
    if (const Merge* merge = merges_.find(pair))
      candidates.push({pair, merge->rank, left, merge->result});
  };

  for (int i = 0; i < count; ++i) links[i] = {i - 1, i + 1};
  for (int i = 0; i + 1 < count; ++i) consider(i);
  while (!candidates.empty()) {
    const auto best = candidates.pop();
    if (pair_at(best.left) != best.pair) continue;

    Link& link = links[best.left];
    symbol[best.left] = best.result;
    symbol[link.next] = kNone;
    link.next = links[link.next].next;
    if (link.next < count) links[link.next].previous = best.left;
    if (link.previous >= 0) consider(link.previous);
    consider(best.left);
  }
  symbols.resize(std::remove(symbol, symbol + count, kNone) - symbols.data());
}

}  // namespace tessera
