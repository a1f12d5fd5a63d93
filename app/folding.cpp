#include "app/folding.hpp"

#include "base/text.hpp"

#include <algorithm>
#include <charconv>
#include <set>

namespace dscheckpoint::cli {
namespace {

constexpr std::size_t deepest_branch = 16;
constexpr std::size_t most_branches = 16; // that are shown, of one parent

std::vector<std::string_view> parts_of(std::string_view name) {
  std::vector<std::string_view> parts;
  for (std::size_t dot = 0; parts.size() < deepest_branch && (dot = name.find('.')) != name.npos;
       name.remove_prefix(dot + 1)) {
    parts.push_back(name.substr(0, dot));
  }
  parts.push_back(name);
  return parts;
}

// "layer_7" gives "layer_" and 7, and "7" gives "" and 7. But "fc1" and "ln_1" name roles.
std::pair<std::string_view, std::optional<std::uint64_t>> split_number(std::string_view part) {
  const std::size_t start = part.find_last_not_of("0123456789") + 1;
  const std::string_view stem = part.substr(0, start);
  const bool counts = stem.empty() || stem == "rank" || (stem.size() > 4 && stem.ends_with('_'));
  std::uint64_t number = 0;
  const auto parsed = std::from_chars(part.data() + start, part.data() + part.size(), number);
  if (!counts || parsed.ec != std::errc() || std::to_string(number) != part.substr(start))
    return {part, std::nullopt};
  return {stem, number};
}

std::string numbers_text(const std::set<std::uint64_t>& numbers) {
  if (numbers.size() < 2) return numbers.empty() ? "" : std::to_string(*numbers.begin());
  const bool has_gaps = *numbers.rbegin() - *numbers.begin() + 1 != numbers.size();
  return text("[{}{}-{}]", has_gaps ? text("{} of ", numbers.size()) : "", *numbers.begin(),
              *numbers.rbegin());
}

std::uint64_t own_bytes(const TensorInfo& tensor) {
  return tensor.alias_of ? 0 : byte_size(tensor.dtype, tensor.shape);
}

class Branch {
public:
  void add(const TensorInfo& tensor, std::span<const std::string_view> path) {
    ++count_;
    size_bytes_ += own_bytes(tensor);
    if (path.empty()) {
      dtypes_.insert(tensor.dtype);
      shapes_.insert(tensor.shape);
      tied_count_ += tensor.alias_of ? 1 : 0;
      return;
    }
    const auto [stem, number] = split_number(path.front());
    const auto [place, is_new] = places_.try_emplace({stem, number.has_value()}, children_.size());
    if (is_new) children_.emplace_back().stem_ = stem;
    if (number) children_[place->second].numbers_.insert(*number);
    children_[place->second].add(tensor, path.subspan(1));
  }

  void list_children(const std::string& indent, std::vector<std::string>& rows) const {
    const std::size_t shown =
        children_.size() > most_branches + 1 ? most_branches : children_.size();
    for (const Branch& child : std::span(children_).first(shown)) child.list(indent, "", rows);
    Branch rest;
    for (const Branch& child : std::span(children_).subspan(shown)) {
      rest.count_ += child.count_;
      rest.size_bytes_ += child.size_bytes_;
    }
    if (rest.count_ > 0)
      rows.push_back(rest.row(text("{}... and {} more", indent, children_.size() - shown)));
  }

private:
  void list(const std::string& indent, const std::string& chain,
            std::vector<std::string>& rows) const {
    const std::string label = text("{}{}{}", chain, stem_, numbers_text(numbers_));
    if (children_.size() == 1 && shapes_.empty())
      return children_.front().list(indent, label + ".", rows);
    // A weight and its bias, or Adam's moments, are one row.
    const auto is_leaf = [](const Branch& child) {
      return child.children_.empty() && child.numbers_.empty();
    };
    if (shapes_.empty() && children_.size() <= 4 && std::ranges::all_of(children_, is_leaf)) {
      rows.push_back(merged_row(indent + label));
      return;
    }
    rows.push_back(row(indent + label));
    list_children(indent + "  ", rows);
  }

  [[nodiscard]] std::string merged_row(const std::string& label) const {
    Branch all;
    std::string names;
    for (const Branch& child : children_) {
      all.count_ += child.count_;
      all.size_bytes_ += child.size_bytes_;
      all.tied_count_ += child.tied_count_;
      all.dtypes_.insert(child.dtypes_.begin(), child.dtypes_.end());
      all.shapes_.insert(child.shapes_.begin(), child.shapes_.end());
      names += text("{}{}", names.empty() ? "" : ", ", child.stem_);
    }
    return all.row(text("{}.{{{}}}", label, names));
  }

  // Names come last, as only they have no useful bound on their width.
  [[nodiscard]] std::string row(const std::string& label) const {
    std::string type;
    for (const DType dtype : dtypes_)
      type += text("{}{}", type.empty() ? "" : "/", to_string(dtype));
    if (shapes_.size() > 2) type += " " + counted(shapes_.size(), "shape");
    for (auto shape = shapes_.rbegin(); shapes_.size() <= 2 && shape != shapes_.rend(); ++shape)
      type += " " + shape_text(*shape);
    return text("  {:>10}  {:>6}  {:<26}  {}{}", human_size(size_bytes_), text("x{}", count_), type,
                label, tied_count_ > 0 ? " (tied)" : "");
  }

  std::string_view stem_;
  std::set<std::uint64_t> numbers_;
  std::uint64_t count_ = 0;
  std::uint64_t tied_count_ = 0;
  std::uint64_t size_bytes_ = 0;
  std::set<DType> dtypes_; // of the tensors whose names end here
  std::set<Shape> shapes_;
  std::vector<Branch> children_;
  std::map<std::pair<std::string_view, bool>, std::size_t> places_; // by stem, and whether numbered
};

} // namespace

std::vector<std::string> tensor_tree(const std::vector<const TensorInfo*>& tensors) {
  Branch root;
  for (const TensorInfo* tensor : tensors) root.add(*tensor, parts_of(tensor->name));
  std::vector<std::string> rows;
  root.list_children("", rows);
  return rows;
}

std::vector<std::string> dtype_totals(const std::vector<const TensorInfo*>& tensors) {
  std::map<DType, std::pair<std::uint64_t, std::uint64_t>> totals; // the bytes, and the count
  for (const TensorInfo* tensor : tensors) {
    totals[tensor->dtype].first += own_bytes(*tensor);
    ++totals[tensor->dtype].second;
  }
  std::vector<std::string> rows;
  rows.reserve(totals.size());
  for (const auto& [dtype, total] : totals) {
    rows.push_back(text("  {:>10}  {:>6}  {:<26}  in all: {}", human_size(total.first),
                        text("x{}", total.second), to_string(dtype),
                        counted(total.first * 8 / element_bits(dtype), "element")));
  }
  return rows;
}

std::vector<std::string> folded_values(const std::vector<PlainValue>& values) {
  constexpr std::size_t longest_text = 60;
  struct Fold {
    std::vector<std::pair<std::string_view, std::set<std::uint64_t>>> parts;
    std::vector<std::string_view> texts; // the first few that differ
  };
  std::vector<Fold> folds;
  std::map<std::string, std::size_t> places;
  for (const PlainValue& value : values) {
    const std::vector<std::string_view> parts = parts_of(value.name);
    std::string pattern;
    for (const std::string_view part : parts) {
      const auto [stem, number] = split_number(part);
      pattern += text("{}{}.", stem, number ? "0" : "");
    }
    const auto [place, is_new] = places.try_emplace(pattern, folds.size());
    Fold& fold = is_new ? folds.emplace_back() : folds[place->second];
    fold.parts.resize(parts.size());
    for (std::size_t i = 0; i < parts.size(); ++i) {
      const auto [stem, number] = split_number(parts[i]);
      fold.parts[i].first = stem;
      if (number) fold.parts[i].second.insert(*number);
    }
    if (fold.texts.size() < longest_text / 2 && std::ranges::count(fold.texts, value.text) == 0)
      fold.texts.emplace_back(value.text);
  }
  std::ranges::stable_sort(folds, {}, [](const Fold& fold) { return fold.parts.size() > 1; });
  std::vector<std::string> rows;
  for (const Fold& fold : folds) {
    std::string name;
    for (const auto& [stem, numbers] : fold.parts)
      name += text(".{}{}", stem, numbers_text(numbers));
    std::string shown;
    for (const std::string_view each : fold.texts)
      shown += text("{}{}", shown.empty() ? "" : " | ", each.substr(0, 2 * longest_text));
    if (shown.size() > longest_text)
      shown = shown.substr(0, std::min(shown.rfind(' ', longest_text), longest_text)) + " ...";
    rows.push_back(text("  {} = {}", name.substr(1), shown));
  }
  return rows;
}

} // namespace dscheckpoint::cli
