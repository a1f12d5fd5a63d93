// check_foreign(): files of each kind, and sets of them against their index.
#include "aio/paths.hpp"
#include "base/failure.hpp"
#include "interop/file_check.hpp"
#include "interop/npy.hpp"
#include "interop/source_tree.hpp"

#include <algorithm>
#include <iterator>
#include <unordered_set>

namespace dscheckpoint::interop {
namespace {

constexpr std::string_view copy_advice = "Get another copy of the file";

void collecting_faults(ForeignReport& report, const aio::Path& path,
                       const std::function<void()>& work) {
  try {
    work();
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::interrupted) throw;
    report.faults.insert(report.faults.end(), error.faults().begin(), error.faults().end());
  }
  for (Fault& fault : report.faults) {
    if (!fault.path.empty()) continue;
    fault.path = to_utf8(path);
    if (fault.operation.empty()) fault.operation = "check";
    if (fault.advice.empty() && fault.kind == ErrorKind::damaged) fault.advice = copy_advice;
  }
}

void check_safetensors(FileScan& scan, FileCheck& check) {
  const TensorFile file = read_tensor_file(scan.region());
  std::vector<TensorSpan> spans;
  for (const safetensors::Entry& entry : file.header.tensors) {
    spans.push_back({entry.name, {file.data_offset + entry.offset, entry.size_bytes}});
  }
  scan_unchecksummed(scan, spans, check);
}

void check_by_kind(aio::Context& context, FileScan& scan, FileCheck& check) {
  switch (check.report.kind) {
  case ForeignKind::torch:
  case ForeignKind::npz: return check_zip(context, scan, check);
  case ForeignKind::torch_legacy: return check_legacy_torch(scan, check);
  case ForeignKind::safetensors: return check_safetensors(scan, check);
  case ForeignKind::npy: {
    const std::uint64_t count = numpy::check_arrays(scan.region());
    scan_unchecksummed(scan, {}, check);
    check.report.tensor_count = count;
    return;
  }
  case ForeignKind::sharded_set: refuse("an index cannot be a shard");
  }
}

FileCheck check_file(aio::Context& context, const aio::Path& path, ForeignKind kind) {
  FileCheck check{.report{.kind = kind}};
  ForeignReport& report = check.report;
  std::optional<FileScan> scan;
  collecting_faults(report, path, [&] {
    report.size_bytes = scan.emplace(context, path).region().size_bytes;
    check_by_kind(context, *scan, check);
  });
  // A file that is still being written is not damaged, and not sound either.
  if (scan) {
    collecting_faults(report, path, [&] {
      if (!scan->changed()) return;
      report.faults = {{.kind = ErrorKind::incomplete,
                        .cause = "the file changed while it was being checked",
                        .advice = "Wait until whatever writes it has finished, then check again"}};
    });
  }
  return check;
}

// The tensors of each shard, by the name that the index gives it.
std::map<std::string, std::vector<std::string>> shards_in(const safetensors::WeightMap& weights) {
  std::map<std::string, std::vector<std::string>> shards;
  for (const auto& [tensor, shard] : weights) shards[shard].push_back(tensor);
  return shards;
}

void check_member(aio::Context& context, const aio::Path& index, const std::string& shard,
                  const std::vector<std::string>& listed, ForeignReport& report) {
  const aio::Path path = report.members.emplace_back(aio::path_below(index.parent_path(), shard));
  const bool checksummed_so_far = std::exchange(report.checksummed, false);
  amending([&] { shard_status(context, index, shard); },
           [&](Fault& fault) { fault.tensors = listed; });
  ForeignKind kind = ForeignKind::safetensors;
  if (is_torch_index_name(to_utf8(index.filename()))) {
    const bool is_legacy = recognise_foreign(context, path) == ForeignKind::torch_legacy;
    kind = is_legacy ? ForeignKind::torch_legacy : ForeignKind::torch;
  }
  FileCheck member = check_file(context, path, kind);
  report.checksummed = checksummed_so_far && member.report.checksummed;
  report.size_bytes += member.report.size_bytes;
  report.bytes_checked += member.report.bytes_checked;
  for (Fault& fault : member.report.faults) {
    if (!member.tensor_names && fault.tensors.empty()) fault.tensors = listed;
    report.faults.push_back(std::move(fault));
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

ForeignReport check_set(aio::Context& context, const aio::Path& index) {
  ForeignReport report{.kind = ForeignKind::sharded_set};
  safetensors::WeightMap weights;
  collecting_faults(report, index, [&] {
    const Region file = open_region(context, index);
    report.size_bytes = file.size_bytes;
    weights = read_index(file);
  });
  report.tensor_count = weights.size();
  report.checksummed = !weights.empty();
  for (const auto& shard : shards_in(weights)) {
    collecting_faults(report, index,
                      [&] { check_member(context, index, shard.first, shard.second, report); });
  }
  return report;
}

} // namespace

bool overlaps(const Fault& failed_read, FileScan::Range range) {
  const std::uint64_t offset = failed_read.offset.value_or(0);
  return range.offset < offset + failed_read.bytes_expected.value_or(0) &&
         offset < range.offset + range.size_bytes;
}

void scan_unchecksummed(FileScan& scan, const std::vector<TensorSpan>& spans, FileCheck& check) {
  check.report.tensor_count = spans.size();
  std::vector<std::string>& names = check.tensor_names.emplace();
  for (const TensorSpan& span : spans) names.push_back(span.name);
  FileScan::Outcome outcome = scan.read_all({});
  for (Fault& fault : outcome.faults) {
    for (const TensorSpan& span : spans) {
      if (span.range.size_bytes > 0 && overlaps(fault, span.range))
        fault.tensors.push_back(span.name);
    }
    check.report.faults.push_back(std::move(fault));
  }
}

ForeignReport check_foreign(aio::Context& context, const aio::Path& path, ForeignKind kind) {
  return kind == ForeignKind::sharded_set ? check_set(context, path)
                                          : check_file(context, path, kind).report;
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
