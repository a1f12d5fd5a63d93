// check_foreign(): a file of each kind.
#include "base/failure.hpp"
#include "interop/check/file_check.hpp"
#include "interop/import/source_tree.hpp"
#include "interop/numpy/npy.hpp"

namespace dscheckpoint::interop {
namespace {

constexpr std::string_view copy_advice = "Get another copy of the file";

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
    const std::uint64_t count = numpy::check_arrays(scan.region(), [&] { context.poll(); });
    scan_unchecksummed(scan, {}, check);
    check.report.tensor_count = count;
    return;
  }
  case ForeignKind::sharded_set: refuse("an index cannot be a shard");
  }
}

} // namespace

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

} // namespace dscheckpoint::interop
