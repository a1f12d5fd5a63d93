// The check of a sharded set: each of its files, and all of them against the index.
#include "aio/paths.hpp"
#include "base/failure.hpp"
#include "interop/check/file_check.hpp"
#include "interop/import/source_tree.hpp"
#include "interop/safetensors/shard_set.hpp"

#include <algorithm>
#include <iterator>
#include <unordered_map>
#include <unordered_set>

namespace dscheckpoint::interop {
namespace {

ShardContents shards_in(const safetensors::WeightMap& weights) {
  ShardContents shards;
  for (const auto& [tensor, shard] : weights) shards[shard].push_back(tensor);
  return shards;
}

// The tensors of one file by name, tied ones too.
class ShardTensors {
public:
  explicit ShardTensors(Contents contents) : contents_(std::move(contents)) {
    for (const TensorData& tensor : contents_.tensors) places_.emplace(tensor.name, &tensor);
    for (const Alias& alias : contents_.aliases) places_.emplace(alias.name, find(alias.target));
  }
  ShardTensors(const ShardTensors&) = delete;
  ShardTensors& operator=(const ShardTensors&) = delete;

  [[nodiscard]] const TensorData* find(std::string_view name) const {
    const auto found = places_.find(name);
    return found == places_.end() ? nullptr : found->second;
  }

private:
  Contents contents_;
  std::unordered_map<std::string_view, const TensorData*> places_;
};

bool are_equal(const TensorData* one, const TensorData* other) {
  if (one == nullptr || other == nullptr) return false;
  if (one->dtype != other->dtype || one->shape != other->shape) return false;
  constexpr std::uint64_t step_bytes = 1 << 20;
  std::vector<std::byte> ours;
  std::vector<std::byte> theirs;
  for (std::uint64_t at = 0; at < one->data.size_bytes() && ours == theirs; at += step_bytes) {
    ours.resize(std::min(step_bytes, one->data.size_bytes() - at));
    theirs.resize(ours.size());
    one->data.read(at, ours);
    other->data.read(at, theirs);
  }
  return ours == theirs;
}

class SetCheck {
public:
  SetCheck(aio::Context& context, const aio::Path& index, Reading reading)
      : context_(context), index_(index), reading_(reading) {}

  ForeignReport run() {
    collecting_faults(report_, index_, [&] {
      const Region file = open_region(context_, index_);
      report_.size_bytes = file.size_bytes;
      weights_ = read_index(file);
    });
    report_.tensor_count = weights_.size();
    report_.checksummed = !weights_.empty();
    for (const auto& shard : shards_in(weights_)) {
      collecting_faults(report_, index_, [&] { check_member(shard.first, shard.second); });
    }
    const std::vector<std::string> leftovers = add_leftovers();
    const Surplus surplus = find_surplus(weights_, contents_);
    for (const auto& [shard, tensors] : surplus.unlisted) warn(unlisted_text(shard, tensors));
    for (const Duplicates& duplicates : surplus.duplicates) {
      if (std::ranges::find(leftovers, duplicates.other) != leftovers.end()) {
        warn(duplicates_text(duplicates));
      } else {
        collecting_faults(report_, index_, [&] { judge(duplicates); });
      }
    }
    return std::move(report_);
  }

private:
  [[nodiscard]] aio::Path path_of(const std::string& shard) const {
    return aio::path_below(index_.parent_path(), shard);
  }

  [[nodiscard]] ForeignKind kind_of(const std::string& shard) const {
    if (!is_torch_index_name(to_utf8(index_.filename()))) return ForeignKind::safetensors;
    const bool is_legacy = recognise_foreign(context_, path_of(shard)) == ForeignKind::torch_legacy;
    return is_legacy ? ForeignKind::torch_legacy : ForeignKind::torch;
  }

  void warn(const std::string& message) { context_.warn(text("{}: {}", to_utf8(index_), message)); }

  void check_member(const std::string& shard, const std::vector<std::string>& listed) {
    const aio::Path path = report_.members.emplace_back(path_of(shard));
    const bool checksummed_so_far = std::exchange(report_.checksummed, false);
    amending([&] { shard_status(context_, index_, shard); },
             [&](Fault& fault) { fault.tensors = listed; });
    FileCheck member = check_file(context_, path, kind_of(shard), reading_);
    report_.checksummed = checksummed_so_far && member.report.checksummed;
    report_.size_bytes += member.report.size_bytes;
    report_.bytes_checked += member.report.bytes_checked;
    if (member.report.faults.empty() && member.tensor_names) {
      contents_[shard] = member.root_keys.value_or(*member.tensor_names);
    }
    for (Fault& fault : member.report.faults) {
      if (!member.tensor_names && fault.tensors.empty()) fault.tensors = listed;
      report_.faults.push_back(std::move(fault));
    }
    if (!member.tensor_names) return;
    const std::unordered_set<std::string_view> held(member.tensor_names->begin(),
                                                    member.tensor_names->end());
    Fault missing{.kind = ErrorKind::damaged, .advice = std::string(index_advice)};
    std::ranges::copy_if(listed, std::back_inserter(missing.tensors),
                         [&](const std::string& name) { return !held.contains(name); });
    if (missing.tensors.empty()) return;
    missing.cause = text("{} lacks {} that the index puts there", quote(shard),
                         counted(missing.tensors.size(), "tensor"));
    throw Error(std::move(missing));
  }

  // They are no part of the set, so neither they nor a failure to find them can make it unsound.
  std::vector<std::string> add_leftovers() {
    std::vector<std::string> names;
    try {
      names = list_source(context_, aio::parent_directory(index_));
    } catch (const Error& error) {
      if (error.kind() == ErrorKind::interrupted) throw;
    }
    std::vector<std::string> leftovers = leftover_shards(weights_, names);
    for (const std::string& name : leftovers) {
      warn(text("{} is named like a shard of this set, but the index omits it", quote(name)));
      ForeignReport ignored;
      collecting_faults(ignored, index_, [&] {
        shard_status(context_, index_, name);
        if (kind_of(name) != ForeignKind::safetensors) return;
        TensorFile file = read_tensor_file(open_region(context_, path_of(name)));
        for (auto& entry : file.header.tensors) contents_[name].push_back(std::move(entry.name));
      });
    }
    return leftovers;
  }

  // A file that cannot be converted has no tensors to compare.
  Contents open_member(OpenFiles& files, const std::string& shard) const {
    try {
      return open_foreign(files, path_of(shard), kind_of(shard), Unknown::inspected);
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::usage) throw;
      return {};
    }
  }

  // Some loaders go by the index and others keep the last copy read, so the copies must be equal.
  void judge(const Duplicates& duplicates) {
    OpenFiles files(context_);
    const ShardTensors used(open_member(files, duplicates.used));
    const ShardTensors other(open_member(files, duplicates.other));
    Duplicates equal{duplicates.used, duplicates.other};
    Duplicates stale = equal;
    for (const std::string& name : duplicates.tensors) {
      (are_equal(used.find(name), other.find(name)) ? equal : stale).tensors.push_back(name);
    }
    if (!equal.tensors.empty()) warn(duplicates_text(equal) + "; the copies are equal");
    if (stale.tensors.empty()) return;
    throw Error(Fault{.kind = ErrorKind::damaged,
                      .cause = duplicates_text(stale) + ", so loaders may disagree on the value",
                      .tensors = stale.tensors,
                      .advice = std::string(index_advice)});
  }

  aio::Context& context_;
  const aio::Path& index_;
  Reading reading_;
  ForeignReport report_{.kind = ForeignKind::sharded_set};
  safetensors::WeightMap weights_;
  ShardContents contents_; // of the sound shards
};

} // namespace

ForeignReport check_set(aio::Context& context, const aio::Path& index, Reading reading) {
  return SetCheck(context, index, reading).run();
}

std::vector<aio::Path> set_members(aio::Context& context, const aio::Path& index) {
  const safetensors::WeightMap weights =
      parsing(index, download_advice, [&] { return read_index(open_region(context, index)); });
  std::vector<aio::Path> members;
  for (const auto& shard : shards_in(weights)) {
    members.push_back(aio::path_below(index.parent_path(), shard.first));
  }
  return members;
}

} // namespace dscheckpoint::interop
