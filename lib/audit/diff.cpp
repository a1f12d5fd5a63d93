// diff(): pairs tensors by name, and compares their elements.
#include "audit/sweep.hpp"
#include "audit/values.hpp"
#include "base/failure.hpp"
#include "checkpoint/read/pattern_set.hpp"
#include "dscheckpoint/audit.hpp"
#include "format/state/plain_values.hpp"
#include "store/registry.hpp"

#include <algorithm>

namespace dscheckpoint {
namespace auditing {
namespace {

constexpr std::size_t chunk_elements = max_chunk_bytes / 16; // what the widest dtype allows

// The tensors of one name, by their indexes.
struct Namesakes {
  std::optional<std::size_t> before;
  std::optional<std::size_t> after;
};
using ByName = std::map<std::string_view, Namesakes>;
// By the tensors that hold the bytes, so that tied weights are compared once.
using Gaps = std::map<std::pair<std::size_t, std::size_t>, Gap>;

std::vector<ValueDifference> compare_values(const TensorSet& before, const TensorSet& after,
                                            checkpoint::PatternSet& wanted) {
  std::map<std::string, ValueDifference> by_name;
  for (const auto& [set, side] :
       {std::pair(&before, &ValueDifference::before), std::pair(&after, &ValueDifference::after)}) {
    for (const auto& [name, value] : state::plain_values(set->manifest().state)) {
      if (!wanted.empty() && !wanted.match(name)) continue;
      std::optional<std::string>& own =
          by_name.try_emplace(name, ValueDifference{name}).first->second.*side;
      own ? own->append("; ").append(value) : own.emplace(value); // the keys 1 and "1" share a name
    }
  }
  std::vector<ValueDifference> differences;
  for (auto& [name, entry] : by_name) {
    if (entry.before != entry.after) differences.push_back(std::move(entry));
  }
  return differences;
}

Shape position_of(std::uint64_t element, const Shape& shape) {
  Shape position(shape.size());
  for (std::size_t axis = shape.size(); axis-- > 0;) {
    position[axis] = element % shape[axis];
    element /= shape[axis];
  }
  return position;
}

std::optional<TensorType> type_in(const TensorSet& set, std::optional<std::size_t> index) {
  if (!index) return std::nullopt;
  return TensorType{set.tensors()[*index].dtype, set.tensors()[*index].shape};
}

class Comparison {
public:
  Comparison(TensorSet& before, TensorSet& after, checkpoint::PatternSet& wanted)
      : before_(before), after_(after) {
    for (std::size_t i = 0; i < before.tensors().size(); ++i) {
      names_[before.tensors()[i].name].before = i;
    }
    for (std::size_t i = 0; i < after.tensors().size(); ++i) {
      names_[after.tensors()[i].name].after = i;
    }
    std::erase_if(names_,
                  [&](const auto& each) { return !wanted.empty() && !wanted.match(each.first); });
  }

  DiffResult run(Session& session) {
    measure(session);
    DiffResult result;
    for (const auto& [name, pair] : names_) {
      TensorDifference entry{std::string(name), type_in(before_, pair.before),
                             type_in(after_, pair.after)};
      if (comparable(pair)) entry.elements = summary(pair);
      if (entry.elements && entry.elements->changed_count == 0 &&
          entry.before->dtype == entry.after->dtype) {
        ++result.identical_count;
      } else {
        result.differences.push_back(std::move(entry));
      }
    }
    return result;
  }

private:
  [[nodiscard]] bool comparable(const Namesakes& pair) const {
    return pair.before && pair.after &&
           before_.tensors()[*pair.before].shape == after_.tensors()[*pair.after].shape;
  }

  [[nodiscard]] Gaps::key_type holders(const Namesakes& pair) const {
    return {before_.holder(*pair.before), after_.holder(*pair.after)};
  }

  void measure(Session& session) {
    for (const auto& [name, pair] : names_) {
      if (comparable(pair)) gaps_.try_emplace(holders(pair));
    }
    const auto cut = [](const TensorSet& set, std::size_t tensor) {
      return Cut{tensor, chunk_elements * element_bits(set.tensors()[tensor].dtype) / 8};
    };
    std::vector<SweepItem> items;
    for (const auto& [pair, gap] : gaps_) {
      items.push_back({cut(before_, pair.first), cut(after_, pair.second)});
    }
    std::mutex mutex;
    sweep(session, "diff", {&before_, &after_}, items, [&](const Chunk& chunk) {
      const auto& [one, other] = items[chunk.item];
      Gap& whole = gaps_.at({one.tensor, other.tensor});
      std::unique_lock lock(mutex);
      const double largest = whole.largest;
      lock.unlock();
      const Gap gap =
          compare_elements({before_.tensors()[one.tensor].dtype, chunk.bytes[0]},
                           {after_.tensors()[other.tensor].dtype, chunk.bytes[1]}, largest);
      lock.lock();
      if (gap.changed_count > 0) whole.merge(gap, chunk.number * chunk_elements);
    });
  }

  [[nodiscard]] ElementDifference summary(const Namesakes& pair) const {
    const TensorInfo& tensor = before_.tensors()[*pair.before];
    const Gap& gap = gaps_.at(holders(pair));
    ElementDifference out{element_count(tensor.dtype, before_.size_bytes(*pair.before)),
                          gap.changed_count, gap.nonfinite_count, gap.largest};
    if (gap.largest > 0) out.largest_at = position_of(gap.largest_at, tensor.shape);
    return out;
  }

  TensorSet& before_;
  TensorSet& after_;
  ByName names_;
  Gaps gaps_;
};

} // namespace
} // namespace auditing

DiffResult diff(const std::filesystem::path& before, const std::filesystem::path& after,
                const DiffOptions& options) {
  auditing::Session session(options.io);
  const store::Place first = store::locate(session.context, before);
  const store::Place second = store::locate(session.context, after);
  const auto one = interop::open(session.context, first, auditing::for_audit);
  const auto other = interop::open(session.context, second, auditing::for_audit);
  const bool has_values =
      options.values && !(one->manifest().state.empty() && other->manifest().state.empty());
  if (one->tensors().empty() && other->tensors().empty() && !has_values) {
    auditing::refuse_no_tensors(before, "diff");
  }
  checkpoint::PatternSet wanted(options.only);
  auditing::Comparison comparison(*one, *other, wanted);
  std::vector<ValueDifference> values;
  if (options.values) values = auditing::compare_values(*one, *other, wanted);
  if (const auto unused = wanted.first_unmatched()) {
    refuse("the pattern {} matches no tensor {}on either side", quote(*unused),
           options.values ? "or value " : "");
  }
  DiffResult result = session.context.with_statistics([&] { return comparison.run(session); });
  result.value_differences = std::move(values);
  return result;
}

} // namespace dscheckpoint
