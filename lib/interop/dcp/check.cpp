// Every CRC of a DCP folder, in one pass over each file.
#include "aio/paths.hpp"
#include "interop/check/file_check.hpp"
#include "interop/dcp/dcp.hpp"
#include "interop/torch/torch_file.hpp"

#include <algorithm>

namespace dscheckpoint::interop::dcp {
namespace {

struct Placed {
  const Entry* entry;
  const Item* item;
};

struct Summed {
  zip::Entry record;
  const Entry* entry;
};

// Many items often fail for one reason, as behind a cut.
void add_fault(ForeignReport& report, Fault fault, const Placed& at) {
  Fault* last = report.faults.empty() ? nullptr : &report.faults.back();
  const auto is_cut = [](const Fault& each) {
    return each.cause.starts_with("the file is truncated");
  };
  if (last != nullptr && last->path.empty() && is_cut(*last) && is_cut(fault)) {
    last->tensors.push_back(at.entry->name);
    last->bytes_expected = at.item->offset + at.item->size_bytes - last->offset.value_or(0);
    return;
  }
  fault.tensors = {at.entry->name};
  fault.offset = at.item->offset;
  fault.bytes_expected = at.item->size_bytes;
  report.faults.push_back(std::move(fault));
}

std::vector<Summed> find_records(aio::Context& context, const Region& file,
                                 const std::vector<Placed>& items, ForeignReport& report) {
  std::vector<Summed> records;
  std::uint64_t end = 0;
  for (const Placed& at : items) {
    context.poll();
    try {
      if (at.item->offset < end) malformed("the metadata puts two items in one place");
      const auto entries = find_zip(file, *at.entry, *at.item);
      end = at.item->offset + at.item->size_bytes;
      const bool has_crcs = entries && torch::has_crcs(*entries) &&
                            std::ranges::none_of(*entries, &zip::Entry::deflated);
      if (!has_crcs && at.entry->is_tensor) report.checksummed = false;
      if (!has_crcs) continue;
      for (const zip::Entry& record : *entries) records.push_back({record, at.entry});
    } catch (const Error& error) {
      if (error.kind() == ErrorKind::interrupted) throw;
      add_fault(report, error.fault(), at);
    }
  }
  return records;
}

void check_data(aio::Context& context, FileScan& scan, const std::vector<Placed>& items,
                ForeignReport& report) {
  const std::vector<Summed> records = find_records(context, scan.region(), items, report);
  std::vector<std::atomic<std::uint32_t>> crcs(records.size());
  const auto take = [&](std::uint64_t offset, std::span<const std::byte> bytes) {
    const auto end_of = [](const Summed& each) { return each.record.end_offset; };
    for (auto each = std::ranges::upper_bound(records, offset, {}, end_of);
         each != records.end() && each->record.header_offset < offset + bytes.size(); ++each) {
      crcs[each - records.begin()] ^= zip::crc_share_of(each->record, offset, bytes);
    }
  };
  FileScan::Outcome outcome = scan.read_all({.take = take});
  for (std::size_t i = 0; i < records.size() && !outcome.gave_up; ++i) {
    const auto& [record, entry] = records[i];
    const auto unread =
        std::ranges::find_if(outcome.faults, [&, &own = record](const Fault& fault) {
          return overlaps(fault, {own.data_offset, own.size_bytes});
        });
    if (unread != outcome.faults.end()) {
      unread->tensors.push_back(entry->name);
      continue;
    }
    report.bytes_checked += record.size_bytes;
    if (crcs[i] == record.crc) continue;
    Fault& fault = report.faults.emplace_back(zip::crc_fault(record, crcs[i]));
    fault.tensors = {entry->name};
    fault.bytes_expected = record.size_bytes;
  }
  report.faults.insert(report.faults.end(), outcome.faults.begin(), outcome.faults.end());
}

} // namespace

void check(aio::Context& context, const aio::Path& folder, ForeignReport& report) {
  const std::vector<Entry> entries = read_metadata(
      context, folder, [&](const aio::Path& path) { return open_region(context, path); });
  std::map<std::string_view, std::vector<Placed>> by_file;
  for (const Entry& entry : entries) {
    report.tensor_count += entry.is_tensor ? 1 : 0;
    for (const Item& item : entry.items) by_file[item.file].push_back({&entry, &item});
  }
  report.checksummed = true;
  for (auto& [name, unsorted] : by_file) {
    std::vector<Placed>& items = unsorted;
    std::ranges::stable_sort(items, {}, [](const Placed& each) { return each.item->offset; });
    const aio::Path path = report.members.emplace_back(aio::path_below(folder, name));
    collecting_faults(report, path, [&] {
      amending([&] { data_status(context, path); },
               [&](Fault& fault) {
                 for (const Placed& at : items) fault.tensors.push_back(at.entry->name);
               });
      scanning(context, path, report,
               [&](FileScan& scan) { check_data(context, scan, items, report); });
    });
  }
}

} // namespace dscheckpoint::interop::dcp
