// The check of a single file of each kind.
#include "base/failure.hpp"
#include "interop/check/file_check.hpp"
#include "interop/cover/cover.hpp"
#include "interop/gguf/gguf.hpp"
#include "interop/hub/record.hpp"
#include "interop/import/source_tree.hpp"
#include "interop/numpy/npy.hpp"
#include "interop/torch/container.hpp"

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

void check_gguf(aio::Context& context, FileScan& scan, FileCheck& check) {
  gguf::Header header = gguf::read_header(scan.region(), [&] { context.poll(); });
  check.report.unchecked = header.unknown_type;
  check.metadata = std::move(header.metadata);
  std::vector<TensorSpan> spans;
  for (const gguf::Tensor& tensor : header.tensors) {
    spans.push_back({tensor.name, {tensor.offset, tensor.size_bytes}});
  }
  scan_unchecksummed(scan, spans, check);
}

void check_by_kind(aio::Context& context, FileScan& scan, FileCheck& check) {
  switch (check.report.kind) {
  case ForeignKind::torch:
  case ForeignKind::npz: return check_zip(context, scan, check);
  case ForeignKind::torch_legacy:
    return scan_unchecksummed(scan, legacy_layout(scan.region(), [&] { context.poll(); }), check);
  case ForeignKind::safetensors: return check_safetensors(scan, check);
  case ForeignKind::npy: {
    const std::uint64_t count = numpy::check_arrays(scan.region(), [&] { context.poll(); });
    scan_unchecksummed(scan, {}, check);
    check.report.tensor_count = count;
    return;
  }
  case ForeignKind::gguf: return check_gguf(context, scan, check);
  case ForeignKind::hub_file: return;
  default: refuse("{} is not the format of a single file", to_string(check.report.kind));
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

void scanning(aio::Context& context, const aio::Path& path, ForeignReport& report,
              const std::function<void(FileScan&)>& work) {
  const std::size_t earlier_count = report.faults.size();
  std::optional<FileScan> scan;
  collecting_faults(report, path, [&] {
    report.size_bytes += scan.emplace(context, path).region().size_bytes;
    work(*scan);
  });
  if (!scan) return;
  // A file that is still being written is not damaged, and not sound either.
  collecting_faults(report, path, [&] {
    if (!scan->changed()) return;
    report.faults.resize(earlier_count);
    report.faults.push_back(
        {.kind = ErrorKind::incomplete,
         .cause = "the file changed while it was being checked",
         .advice = "Wait until whatever writes it has finished, then check again"});
  });
}

FileCheck check_file(aio::Context& context, const aio::Path& path, ForeignKind kind,
                     Reading reading) {
  FileCheck check{.report{.kind = kind}, .reading = reading};
  scanning(context, path, check.report, [&](FileScan& scan) {
    std::optional<hub::Record> record = hub::find_record(context, path);
    if (!record) record = find_recorded_hash(context, path); // through a link
    if (record) check.reading = Reading::checkable;          // the hash reads it all
    collecting_faults(check.report, path, [&] { check_by_kind(context, scan, check); });
    if (record) hub::check_record(context, scan, *record, check.report);
  });
  return check;
}

std::vector<TensorSpan> legacy_layout(const Region& file, const std::function<void()>& poll) {
  const torch::Container container = torch::open_legacy(file, max_checked_pickle_bytes, poll);
  std::vector<TensorSpan> spans;
  for (torch::StorageUse& use : torch::survey(*container.root)) {
    const Region storage = container.storage(use.key);
    about_tensor(use.name,
                 [&] { torch::check_storage_size(use.key, use.reach_bytes, storage.size_bytes); });
    spans.push_back({std::move(use.name), {storage.offset, storage.size_bytes}});
  }
  return spans;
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
  if (check.reading != Reading::everything) return;
  FileScan::Outcome outcome = scan.read_all({});
  for (Fault& fault : outcome.faults) {
    for (const TensorSpan& span : spans) {
      if (span.range.size_bytes > 0 && overlaps(fault, span.range))
        fault.tensors.push_back(span.name);
    }
    check.report.faults.push_back(std::move(fault));
  }
}

} // namespace dscheckpoint::interop
