// The methods of Python's str, list and dict that change nothing, and the global functions.
#include <algorithm>
#include <array>
#include <ctime>

#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"
#include "text/jinja/print.h"
#include "text/jinja/strings.h"
#include "text/unicode.h"

namespace tessera::jinja {
namespace {

using Self = const Value&;
using Args = const Arguments&;

template <Ends Side>
Value strip_method(Self self, Args args) {
  return Value(strip(self.text(), Side, args.get(0, "chars")));
}

template <Ends From>
Value split_method(Self self, Args args) {
  const int64_t limit = args.get(1, "maxsplit", Value(-1)).integer();
  return Value(split(self.text(), args.get(0, "sep"), limit, From));
}

template <Ends From>
Value partition(Self self, Args args) {
  const Value separator(args.get(0, "sep").text());
  const List parts = split(self.text(), separator, 1, From);
  const Value empty("");
  if (parts.size() == 2) return Value(List{parts[0], separator, parts[1]}, Flavor::Tuple);
  return Value(From == Ends::Left ? List{self, empty, empty} : List{empty, empty, self},
               Flavor::Tuple);
}

// The part that a search's optional `start` and `end` select.
Value searched_part(Self self, Args args) {
  if (args.positional.size() < 2) return self;
  return get_slice(self, args.positional[1], args.get(2, "end", Value::none()), Value::none());
}

template <Ends Side>
Value has_affix(Self self, Args args) {
  const Value text = searched_part(self, args);
  const Value given = args.get(0, "affix");
  return Value(
      std::ranges::any_of(given.is(Kind::List) ? given.list() : List{given}, [&](Self affix) {
        return Side == Ends::Left ? text.str().starts_with(affix.str())
                                  : text.str().ends_with(affix.str());
      }));
}

template <Ends Side>
Value remove_affix(Self self, Args args) {
  if (!has_affix<Side>(self, args).truthy()) return self;
  const size_t size = args.get(0, "affix").str().size();
  const MarkedText& text = self.text();
  return Value(Side == Ends::Left ? text.slice(size, text.size())
                                  : text.slice(0, text.size() - size));
}

template <Ends From>
Value find_method(Self self, Args args) {
  const Value text = searched_part(self, args);
  const Value part = args.get(0, "sub");
  const size_t at = From == Ends::Left ? text.str().find(part.str()) : text.str().rfind(part.str());
  if (at == std::string::npos) return Value(-1);
  const Value start = args.get(1, "start", Value::none());
  const size_t skipped =
      start.truthy() ? get_slice(self, Value::none(), start, Value::none()).length() : 0;
  return Value(skipped + count_characters(std::string_view(text.str()).substr(0, at)));
}

Value string_index(Self self, Args args) {
  Value position = find_method<Ends::Left>(self, args);
  if (position.integer() < 0) fail("substring not found");
  return position;
}

Value string_count(Self self, Args args) {
  const Value text = searched_part(self, args);
  const Value part = args.get(0, "sub");
  if (part.str().empty()) return Value(text.length() + 1);
  return Value(split(text.text(), part, -1, Ends::Left).size() - 1);
}

template <bool (*Predicate)(char32_t)>
Value all_characters(Self self, Args /*args*/) {
  std::string_view rest = self.str();
  while (!rest.empty() && Predicate(first_character(rest).code))
    rest.remove_prefix(first_character(rest).size);
  return Value(self.truthy() && rest.empty());
}

bool is_alphanumeric(char32_t code) { return is_letter(code) || is_digit(code); }

bool is_uncased(char32_t code) { return to_upper(code) == to_lower(code); }

constexpr Builtin<Value> kStringMethods[] = {
    {"strip", strip_method<Ends::Both>},
    {"lstrip", strip_method<Ends::Left>},
    {"rstrip", strip_method<Ends::Right>},
    {"split", split_method<Ends::Left>},
    {"rsplit", split_method<Ends::Right>},
    {"partition", partition<Ends::Left>},
    {"rpartition", partition<Ends::Right>},
    {"startswith", has_affix<Ends::Left>},
    {"endswith", has_affix<Ends::Right>},
    {"removeprefix", remove_affix<Ends::Left>},
    {"removesuffix", remove_affix<Ends::Right>},
    {"find", find_method<Ends::Left>},
    {"rfind", find_method<Ends::Right>},
    {"index", string_index},
    {"count", string_count},
    {"isspace", all_characters<is_space>},
    {"isdigit", all_characters<is_digit>},
    {"isalpha", all_characters<is_letter>},
    {"isalnum", all_characters<is_alphanumeric>},
    {"islower", [](Self self, Args args) { return Value(apply_test("lower", self, args)); }},
    {"isupper", [](Self self, Args args) { return Value(apply_test("upper", self, args)); }},
    {"upper", [](Self self, Args) { return Value(upper(self.text())); }},
    {"lower", [](Self self, Args) { return Value(lower(self.text())); }},
    {"capitalize", [](Self self, Args) { return Value(capitalize(self.text())); }},
    {"title", [](Self self, Args) { return Value(title(self.text(), is_uncased)); }},
    {"replace", [](Self self, Args args) { return apply_filter("replace", self, args); }},
    {"format", [](Self self, Args args) { return Value(format_braces(self.text(), args)); }},
    {"join",
     [](Self self, Args args) { return Value(join(args.get(0, "items").items(), self.text())); }},
    {"splitlines",
     [](Self self, Args args) {
       return Value(split_lines(self.text(), args.get(0, "keepends").truthy()));
     }},
};

Value refuse_change(Self /*self*/, Args /*args*/) {
  fail("a template cannot change a list or a mapping");
}

Value list_index(Self self, Args args) {
  const auto item = std::ranges::find(self.list(), args.get(0, "value"));
  if (item == self.list().end()) fail("the value is not in the list");
  return Value(item - self.list().begin());
}

constexpr Builtin<Value> kListMethods[] = {
    {"index", list_index},
    {"count",
     [](Self self, Args args) {
       return Value(std::ranges::count(self.list(), args.get(0, "value")));
     }},
    {"copy", [](Self self, Args) { return self; }},
    {"append", refuse_change},
    {"extend", refuse_change},
    {"insert", refuse_change},
    {"pop", refuse_change},
};

Value dict_get(Self self, Args args) {
  const Value* item = find(self.dict(), args.get(0, "key"));
  return item != nullptr ? *item : args.get(1, "default", Value::none());
}

Value dict_values(Self self, Args /*args*/) {
  List values;
  for (const auto& entry : self.dict()) values.push_back(entry.second);
  return Value(std::move(values));
}

constexpr Builtin<Value> kDictMethods[] = {
    {"get", dict_get},
    {"items", [](Self self, Args) { return Value(dict_items(self.dict())); }},
    {"keys", [](Self self, Args) { return Value(self.items()); }},
    {"values", dict_values},
    {"copy", [](Self self, Args) { return self; }},
};

Value range(Args args) {
  constexpr size_t kLongest = 100'000;  // As in Jinja's sandbox.
  const bool from_zero = args.positional.size() < 2;
  const int64_t stop = args.get(from_zero ? 0 : 1, "stop").integer();
  const int64_t step = args.get(2, "step", Value(1)).integer();
  if (step == 0) fail("a range's step cannot be zero");
  List numbers;
  for (int64_t i = from_zero ? 0 : args.positional[0].integer(); step > 0 ? i < stop : i > stop;) {
    if (numbers.size() == kLongest) fail("a range has more than 100000 items");
    numbers.emplace_back(i);
    if (__builtin_add_overflow(i, step, &i)) break;
  }
  return Value(std::move(numbers));
}

Value strftime_now(Args args) {
  const MarkedText format = args.get(0, "format").text();
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  localtime_r(&now, &local);
  std::array<char, 1024> text{};
  const size_t size = std::strftime(text.data(), text.size(), format.str().c_str(), &local);
  MarkedText formatted;
  formatted.append({text.data(), size}, format.strongest_mark(0, format.size()));
  return Value(std::move(formatted));
}

Value raise_exception(Args args) { throw TemplateRaised(to_text(args.get(0, "message")).str()); }

}  // namespace

std::optional<Value> bind_method(const Value& value, std::string_view name) {
  const Builtin<Value>* method = nullptr;
  if (value.is(Kind::String)) method = find_builtin(kStringMethods, name);
  if (value.is(Kind::List)) method = find_builtin(kListMethods, name);
  if (value.is(Kind::Dict)) method = find_builtin(kDictMethods, name);
  if (method == nullptr) return std::nullopt;
  return make_function([method, value](Args args) { return method->call(value, args); }, value);
}

std::optional<Value> find_global(std::string_view name) {
  if (name == "range") return make_function(range);
  if (name == "dict") return make_function([](Args args) { return Value(make_dict(args)); });
  if (name == "strftime_now") return make_function(strftime_now);
  if (name == "raise_exception") return make_function(raise_exception);
  return std::nullopt;
}

Dict make_dict(const Arguments& arguments) {
  Dict dict;
  for (const Value& source : arguments.positional) {
    for (const Value& pair : source.is(Kind::Dict) ? dict_items(source.dict()) : source.items()) {
      if (pair.list().size() != 2) fail("a mapping is made of pairs");
      assign(dict, pair.list()[0], pair.list()[1]);
    }
  }
  for (const auto& [name, value] : arguments.named) assign(dict, name, value);
  return dict;
}

List dict_items(const Dict& dict) {
  List pairs;
  for (const auto& [key, value] : dict) pairs.emplace_back(List{key, value}, Flavor::Tuple);
  return pairs;
}

}  // namespace tessera::jinja
