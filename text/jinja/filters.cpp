// Jinja's filters, with transformers' `tojson`.
#include <algorithm>
#include <charconv>
#include <cmath>
#include <map>

#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"
#include "text/jinja/print.h"
#include "text/jinja/strings.h"

namespace tessera::jinja {
namespace {

using Self = const Value&;
using Args = const Arguments&;

// Text.

// An indent is given as its text or as its width.
MarkedText indentation(const Value& indent) {
  return (indent.is(Kind::String) ? indent : apply(Operator::Multiply, Value(" "), indent)).text();
}

Value tojson(Self self, Args args) {
  JsonStyle style;
  style.ensure_ascii = args.get(0, "ensure_ascii").truthy();
  style.sort_keys = args.get(3, "sort_keys").truthy();
  if (const Value indent = args.get(1, "indent"); !indent.is_absent()) {
    style.indent = indentation(indent);
    style.item_separator = MarkedText(",");
  }
  if (const Value separators = args.get(2, "separators"); !separators.is_absent()) {
    style.item_separator = get_item(separators, Value(0)).text();
    style.key_separator = get_item(separators, Value(1)).text();
  }
  return Value(to_json(self, style));
}

Value indent(Self self, Args args) {
  const MarkedText prefix = indentation(args.get(0, "width", Value(4)));
  const bool first = args.get(1, "first").truthy();
  const bool blank = args.get(2, "blank").truthy();
  MarkedText source = self.text();
  source.append("\n");
  const List lines = split_lines(source, false);
  MarkedText out;
  for (size_t i = 0; i < lines.size(); ++i) {
    if (i > 0) out.append("\n");
    if (i == 0 ? first : blank || lines[i].truthy()) append(out, prefix);
    append(out, lines[i].text());
  }
  return Value(std::move(out));
}

Value replace_filter(Self self, Args args) {
  const Value count = args.get(2, "count");
  return Value(replace(Value(to_text(self)), Value(to_text(args.get(0, "old"))),
                       to_text(args.get(1, "new")), count.is_absent() ? -1 : count.integer()));
}

Value escape(Self self, Args /*args*/) {
  return self.flavor() == Flavor::Markup ? self : Value(escape_html(to_text(self)), Flavor::Markup);
}

bool ends_title_word(char32_t code) {
  return is_space(code) || std::u32string_view(U"-({[<").find(code) != std::string::npos;
}

// Numbers.

template <class T>
std::optional<T> parse_number(const Value& value) {
  if (!value.is(Kind::String)) return std::nullopt;
  std::string_view text = strip(value.str(), Ends::Both);
  if (text.starts_with('+')) text.remove_prefix(1);
  T number{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || end != text.data() + text.size()) return std::nullopt;
  return number;
}

std::optional<double> as_float(Self self) {
  if (self.is(Kind::Undefined)) self.reject("a number");
  return self.is_number() ? self.number() : parse_number<double>(self);
}

Value float_filter(Self self, Args args) {
  const auto number = as_float(self);
  return number ? Value(*number) : args.get(0, "default", Value(0.0));
}

Value int_filter(Self self, Args args) {
  if (self.is_integral()) return Value(self.integer());
  if (const auto integer = parse_number<int64_t>(self)) return Value(*integer);
  const auto number = as_float(self);
  if (!number || !std::isfinite(*number)) return args.get(0, "default", Value(0));
  return Value(to_integer(*number));
}

Value round_filter(Self self, Args args) {
  // The wider type keeps a product such as 2.675 * 100 on the right side of a tie.
  const long double scale = std::pow(10.0L, args.get(0, "precision", Value(0)).integer());
  const long double scaled = self.number() * scale;
  const Value method = args.get(1, "method", Value("common"));
  if (method.str() == "common") {
    const auto rounded = static_cast<double>(std::nearbyint(scaled) / scale);
    return self.is_integral() ? Value(to_integer(rounded)) : Value(rounded);
  }
  const auto narrow = static_cast<double>(scaled);
  const double whole = method.str() == "ceil" ? std::ceil(narrow) : std::floor(narrow);
  return Value(whole / static_cast<double>(scale));
}

// Sequences.

// Follows a path such as "function.name".
Value follow(Value item, const Value& path) {
  if (path.is_absent()) return item;
  if (!path.is(Kind::String)) return get_item(item, path);
  for (const Value& step : split(path.text(), Value("."), -1, Ends::Left)) {
    const auto index = parse_number<int64_t>(step);
    item = get_item(item, index ? Value(*index) : step);
  }
  return item;
}

// What filters compare each item by. Case is ignored unless the template says otherwise.
List keys_of(const List& items, const Value& case_sensitive, const Value& path) {
  List keys;
  for (const Value& item : items) {
    const Value key = follow(item, path);
    keys.push_back(key.is(Kind::String) && !case_sensitive.truthy() ? Value(lower(key.text()))
                                                                    : key);
  }
  return keys;
}

Value sorted(const List& items, const List& keys, bool reverse) {
  const auto before = [reverse](Self a, Self b) { return reverse ? b < a : a < b; };
  std::multimap<Value, Value, decltype(before)> by_key(before);  // Equal keys keep their order.
  for (size_t i = 0; i < items.size(); ++i) by_key.emplace(keys[i], items[i]);
  List result;
  for (const auto& entry : by_key) result.push_back(entry.second);
  return Value(std::move(result));
}

Value sort(Self self, Args args) {
  const List items = self.items();
  return sorted(items, keys_of(items, args.get(1, "case_sensitive"), args.get(2, "attribute")),
                args.get(0, "reverse").truthy());
}

Value dictsort(Self self, Args args) {
  const List pairs = dict_items(self.dict());
  const Value by(args.get(1, "by") == Value("value") ? 1 : 0);
  return sorted(pairs, keys_of(pairs, args.get(0, "case_sensitive"), by),
                args.get(2, "reverse").truthy());
}

template <bool Largest>
Value extreme(Self self, Args args) {
  const List items = self.items();
  if (items.empty()) return {};
  const List keys = keys_of(items, args.get(0, "case_sensitive"), args.get(1, "attribute"));
  const auto best = Largest ? std::max_element(keys.begin(), keys.end())
                            : std::min_element(keys.begin(), keys.end());
  return items[best - keys.begin()];
}

Value unique(Self self, Args args) {
  const List items = self.items();
  const List keys = keys_of(items, args.get(0, "case_sensitive"), args.get(1, "attribute"));
  List kept;
  for (auto key = keys.begin(); key != keys.end(); ++key)
    if (std::find(keys.begin(), key, *key) == key) kept.push_back(items[key - keys.begin()]);
  return Value(std::move(kept), Flavor::Generator);
}

// `map` and `select` take any false value as empty.
List items_if_any(Self self) { return self.truthy() ? self.items() : List(); }

Value map(Self self, Args args) {
  List items = items_if_any(self);
  for (Value& item : items) {
    if (!args.positional.empty()) {
      item = apply_filter(args.positional[0].str(), item, args.without_first());
    } else {
      item = follow(item, args.get(0, "attribute"));
      if (item.is(Kind::Undefined)) item = args.get(1, "default", item);
    }
  }
  return Value(std::move(items), Flavor::Generator);
}

template <bool Wanted, bool ByAttribute>
Value select(Self self, Args args) {
  const Value path = ByAttribute ? args.get(0, "attribute") : Value();
  const Arguments test = ByAttribute ? args.without_first() : args;
  const Arguments test_arguments = test.without_first();
  List kept;
  for (const Value& item : items_if_any(self)) {
    const Value subject = follow(item, path);
    const bool passes = test.positional.empty()
                            ? subject.truthy()
                            : apply_test(test.positional[0].str(), subject, test_arguments);
    if (passes == Wanted) kept.push_back(item);
  }
  return Value(std::move(kept), Flavor::Generator);
}

Value join_filter(Self self, Args args) {
  const List items = keys_of(self.items(), Value(true), args.get(1, "attribute"));
  return Value(join(items, to_text(args.get(0, "d"))));
}

Value sum(Self self, Args args) {
  Value total = args.get(1, "start", Value(0));
  for (const Value& item : self.items())
    total = apply(Operator::Add, total, follow(item, args.get(0, "attribute")));
  return total;
}

template <int Index>
Value item_at(Self self, Args /*args*/) {
  const bool indexable = self.is(Kind::List) || self.is(Kind::String);
  return get_item(indexable ? self : Value(self.items()), Value(Index));
}

Value reverse(Self self, Args /*args*/) {
  List items = self.items();
  std::reverse(items.begin(), items.end());
  return self.is(Kind::String) ? Value(join(items, {}))
                               : Value(std::move(items), Flavor::Generator);
}

Value items(Self self, Args /*args*/) {
  return Value(self.is(Kind::Undefined) ? List() : dict_items(self.dict()), Flavor::Generator);
}

Value default_filter(Self self, Args args) {
  const bool missing = args.get(1, "boolean").truthy() ? !self.truthy() : self.is(Kind::Undefined);
  return missing ? args.get(0, "default_value", Value("")) : self;
}

Value length(Self self, Args /*args*/) { return Value(self.length()); }

constexpr Builtin<Value> kFilters[] = {
    {"tojson", tojson},
    {"length", length},
    {"count", length},
    {"default", default_filter},
    {"d", default_filter},
    {"trim",
     [](Self self, Args args) {
       return Value(strip(to_text(self), Ends::Both, args.get(0, "chars")));
     }},
    {"string", [](Self self, Args) { return self.is(Kind::String) ? self : Value(to_text(self)); }},
    {"safe", [](Self self, Args) { return Value(to_text(self), Flavor::Markup); }},
    {"escape", escape},
    {"e", escape},
    {"upper", [](Self self, Args) { return Value(upper(to_text(self))); }},
    {"lower", [](Self self, Args) { return Value(lower(to_text(self))); }},
    {"capitalize", [](Self self, Args) { return Value(capitalize(to_text(self))); }},
    {"title", [](Self self, Args) { return Value(title(to_text(self), ends_title_word)); }},
    {"format",
     [](Self self, Args args) { return Value(format_percent(to_text(self), args.positional)); }},
    {"indent", indent},
    {"replace", replace_filter},
    {"int", int_filter},
    {"float", float_filter},
    {"round", round_filter},
    {"abs",
     [](Self self, Args) {
       return apply(Operator::Multiply, self, Value(self.number() < 0 ? -1 : 1));
     }},
    {"list", [](Self self, Args) { return Value(self.items()); }},
    {"items", items},
    {"first", item_at<0>},
    {"last", item_at<-1>},
    {"reverse", reverse},
    {"join", join_filter},
    {"sum", sum},
    {"min", extreme<false>},
    {"max", extreme<true>},
    {"sort", sort},
    {"dictsort", dictsort},
    {"unique", unique},
    {"map", map},
    {"select", select<true, false>},
    {"reject", select<false, false>},
    {"selectattr", select<true, true>},
    {"rejectattr", select<false, true>},
};

}  // namespace

bool is_filter(std::string_view name) { return find_builtin(kFilters, name) != nullptr; }

Value apply_filter(std::string_view name, const Value& value, const Arguments& arguments) {
  const auto* filter = find_builtin(kFilters, name);
  if (filter == nullptr) fail("no filter named '" + std::string(name) + "'");
  return filter->call(value, arguments);
}

}  // namespace tessera::jinja
