#include "format/plan_merge.hpp"

#include "base/failure.hpp"
#include "format/manifest.hpp"
#include "format/tiling.hpp"

#include <algorithm>

namespace dscheckpoint::format {
namespace {

[[noreturn]] void refuse_replica(const TensorInfo& tensor, const std::string& cause) {
  throw Error(
      Fault{.kind = ErrorKind::usage,
            .cause = text("tensor {} is given as replicated, but {}", quote(tensor.name), cause),
            .tensors = {tensor.name},
            .advice = "Make it the same on all ranks, or keep each rank's (in Python, with "
                      "PerRank or Sharded)"});
}

void check_merged(const Manifest& manifest, Coverage coverage) {
  amending([&] { check_contents(manifest, coverage); },
           [](Fault& fault) { fault.cause = "with the parts of all ranks, " + fault.cause; });
}

// Gives tensors of one shape that are divided alike one tiling, which is folded only once.
class TilingTable {
public:
  explicit TilingTable(std::vector<Tiling>& tilings) : tilings_(tilings) {}

  std::size_t add(const Shape& shape, Tiling grids) {
    const auto [entry, is_new] = indexes_.try_emplace(numbers_of(shape, grids), tilings_.size());
    if (is_new) tilings_.push_back(folded(std::move(grids)));
    return entry->second;
  }

private:
  static Shape numbers_of(const Shape& shape, const Tiling& grids) {
    Shape numbers{shape.size()};
    numbers.insert(numbers.end(), shape.begin(), shape.end());
    for (const Grid& grid : grids) {
      numbers.insert(numbers.end(), {grid.rank, grid.repeats.size()});
      numbers.insert(numbers.end(), grid.first.start.begin(), grid.first.start.end());
      numbers.insert(numbers.end(), grid.first.shape.begin(), grid.first.shape.end());
      for (const Repeat& repeat : grid.repeats) {
        numbers.insert(numbers.end(), {repeat.axis, repeat.count, repeat.rank_step});
      }
    }
    return numbers;
  }

  std::vector<Tiling>& tilings_;
  std::map<Shape, std::size_t> indexes_;
};

} // namespace

std::size_t PlanMerger::place_of(std::uint64_t rank, const TensorInfo& tensor) {
  std::vector<TensorInfo>& tensors = merged_.manifest.tensors;
  const auto [found, is_new] = places_.try_emplace(tensor.name, tensors.size());
  if (is_new) {
    tensors.push_back({tensor.name, tensor.dtype, tensor.shape});
    merged_.first_ranks.push_back(rank);
    records_.emplace_back();
  }
  const TensorInfo& known = tensors[found->second];
  if (known.dtype != tensor.dtype || known.shape != tensor.shape) {
    refuse("tensor {} is {} {} on rank {}, and {} {} on rank {}", quote(tensor.name),
           to_string(known.dtype), shape_text(known.shape), merged_.first_ranks[found->second],
           to_string(tensor.dtype), shape_text(tensor.shape), rank);
  }
  return found->second;
}

void PlanMerger::add_claim(std::size_t place, Claim claim) {
  claim.tensor = place;
  const auto [found, is_new] =
      records_[place].claims.try_emplace({claim.box.start, claim.box.shape}, claim);
  if (is_new) return;
  Claim& known = found->second;
  if (known.digest != claim.digest) {
    refuse_replica(
        merged_.manifest.tensors[place],
        text("its bytes differ between rank {} and rank {}", known.first_rank, claim.first_rank));
  }
  known.seen += claim.seen;
  for (Grid& grid : claim.written) {
    // Several sets of holders, unknown to each other, may each write the same bytes.
    if (std::ranges::count(known.written, grid.first, &Grid::first) > 0) continue;
    known.written.push_back(std::move(grid));
  }
}

void PlanMerger::add(std::uint32_t rank, PlanPart part) {
  const Manifest& own = part.manifest;
  merged_.totals.add(part.totals);
  for (const auto& [key, value] : own.metadata) {
    if (merged_.manifest.metadata.try_emplace(key, value).first->second != value) {
      refuse("the metadata {} differs between rank {} and an earlier rank", quote(key), rank);
    }
  }
  directories_.insert(own.directories.begin(), own.directories.end());
  if (!own.state.empty() && !std::exchange(has_state_, true)) merged_.state_rank = part.state_rank;
  state_.add(part.state_rank, own.state);

  std::vector<std::size_t> places;
  places.reserve(own.tensors.size());
  for (std::size_t i = 0; i < own.tensors.size(); ++i) {
    places.push_back(place_of(part.first_ranks[i], own.tensors[i]));
  }
  for (Claim& claim : part.claims) {
    const std::size_t place = places[claim.tensor];
    add_claim(place, std::move(claim));
  }
  for (std::size_t i = 0; i < own.tensors.size(); ++i) {
    const TensorInfo& tensor = own.tensors[i];
    if (tensor.tiling) {
      const Tiling& tiling = own.index.tilings[*tensor.tiling];
      Tiling& grids = records_[places[i]].grids;
      grids.insert(grids.end(), tiling.begin(), tiling.end());
    }
    if (!tensor.alias_of) continue;
    std::optional<std::size_t>& target = merged_.manifest.tensors[places[i]].alias_of;
    if (target.value_or(places[*tensor.alias_of]) != places[*tensor.alias_of]) {
      refuse("tensor {} is tied to different tensors on different ranks", quote(tensor.name));
    }
    target = places[*tensor.alias_of];
  }
}

void PlanMerger::settle_claims(std::size_t place, bool is_whole) {
  Record& record = records_[place];
  for (auto& [box, claim] : record.claims) {
    if (!is_whole) {
      merged_.claims.push_back(std::move(claim));
    } else if (claim.seen >= claim.holders) {
      record.grids.insert(record.grids.end(), claim.written.begin(), claim.written.end());
    } else {
      refuse_replica(merged_.manifest.tensors[place],
                     text("only {} of {} ranks hold it, rank {} among them", claim.seen,
                          claim.holders, claim.first_rank));
    }
  }
}

PlanPart PlanMerger::take(bool is_whole) {
  Manifest& manifest = merged_.manifest;
  TilingTable tilings(manifest.index.tilings);
  for (std::size_t place = 0; place < manifest.tensors.size(); ++place) {
    TensorInfo& tensor = manifest.tensors[place];
    Record& record = records_[place];
    // A rank whose piece is empty cannot see a tie, and need not.
    if (tensor.alias_of && !(record.grids.empty() && record.claims.empty())) {
      refuse("tensor {} is tied to {} on some ranks only", quote(tensor.name),
             quote(manifest.tensors[*tensor.alias_of].name));
    }
    settle_claims(place, is_whole);
    if (!tensor.alias_of) tensor.tiling = tilings.add(tensor.shape, std::move(record.grids));
  }
  manifest.directories.assign(directories_.begin(), directories_.end());
  manifest.state = state_.merged();
  check_merged(manifest, Coverage::part);
  return std::move(merged_);
}

void check_plan(Manifest& plan, std::uint32_t rank_count) {
  plan.index.segments.resize(rank_count);
  check_merged(plan, Coverage::whole);
}

} // namespace dscheckpoint::format
