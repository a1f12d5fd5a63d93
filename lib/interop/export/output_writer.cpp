#include "interop/export/output_writer.hpp"

#include "aio/file.hpp"
#include "base/failure.hpp"
#include "base/function_sink.hpp"
#include "format/crc32.hpp"

#include <algorithm>
#include <cstring>
#include <deque>

namespace dscheckpoint::interop {
namespace {

using Put = FunctionSink::Write;

// One output's bytes: those that are loaded, and the records around them.
class Parts {
public:
  explicit Parts(const OutputFile& output) : output_(output), crcs_(output.entries.size()) {}

  // `put` takes the loaded bytes, on any thread.
  void add_to(std::vector<Wanted>& wanted, Put put) {
    target_ = Target(std::make_shared<FunctionSink>(std::move(put)), 0, output_.size_bytes);
    if (output_.saved != nullptr) wanted.push_back({output_.saved, nullptr, &target_, 0});
    for (const auto& [tensor, offset] : output_.tensors) {
      wanted.push_back({nullptr, tensor, &target_, offset});
    }
  }

  [[nodiscard]] bool has_crcs() const { return !crcs_.empty(); }

  // The bytes lie in one zip entry, if there are any.
  void add_to_crc(std::uint64_t offset, std::span<const std::byte> bytes) {
    if (!has_crcs()) return;
    const auto entry =
        std::ranges::upper_bound(output_.entries, offset, {}, &zip::Entry::end_offset);
    crcs_[static_cast<std::size_t>(entry - output_.entries.begin())] ^=
        format::crc_share(bytes, entry->end_offset - offset - bytes.size());
  }

  // By offset, all but the header. Call it once, when all loaded bytes are in the CRCs.
  std::map<std::uint64_t, std::string> zip_records() {
    std::map<std::uint64_t, std::string> records;
    if (!output_.is_zip) return records;
    std::vector<zip::Entry> entries = output_.entries;
    for (std::size_t i = 0; i < entries.size(); ++i) {
      const std::string& header = output_.entry_headers[i];
      add_to_crc(entries[i].data_offset, bytes_of(header));
      entries[i].crc = crcs_[i];
      records[entries[i].header_offset] = zip::encode_local_header(entries[i]) + header;
    }
    const std::uint64_t end = entries.empty() ? 0 : entries.back().end_offset;
    records[end] = zip::encode_directory(entries, end);
    return records;
  }

private:
  const OutputFile& output_;
  std::vector<std::atomic<std::uint32_t>> crcs_;
  Target target_;
};

// Through the page cache, as tensors lie at any offset. Returns the refusal of a write, if that is
// what stopped it.
std::optional<aio::OsError> write_as_read(aio::Context& context, const TensorSet& source,
                                          const AtomicOutput& staged,
                                          std::span<const OutputFile> outputs, bool preallocate) {
  constexpr std::size_t large_bytes = std::size_t{256} << 10;
  std::mutex mutex;
  std::optional<aio::OsError> refusal;
  const auto write = [&](aio::File& file, std::uint64_t offset, std::span<const std::byte> bytes) {
    try {
      file.write(offset, bytes);
    } catch (const aio::OsError& error) {
      const std::lock_guard lock(mutex);
      if (error.is_refusal()) refusal = error;
      throw;
    }
  };
  std::deque<aio::File> files;
  std::deque<Parts> parts;
  try {
    std::vector<Wanted> wanted;
    for (const OutputFile& output : outputs) {
      aio::File& file =
          files.emplace_back(context, staged.path_for(output.path), staged.limit_for(output.path));
      if (output.size_bytes >= large_bytes && preallocate) file.reserve(output.size_bytes, true);
      write(file, 0, bytes_of(output.header));
      Parts& own = parts.emplace_back(output);
      own.add_to(wanted, [&write, &file, &own](std::uint64_t offset, auto bytes) {
        own.add_to_crc(offset, bytes);
        write(file, offset, bytes);
        // Otherwise the disk would stand idle until the final sync.
        if (bytes.size() >= large_bytes) file.start_writeback(offset, bytes.size());
      });
    }
    source.load(wanted, std::nullopt);
    for (std::size_t i = 0; i < files.size(); ++i) {
      for (const auto& [offset, record] : parts[i].zip_records()) {
        write(files[i], offset, bytes_of(record));
      }
    }
  } catch (const Error& error) {
    if (!refusal) throw;
    std::vector<Fault> others = error.faults();
    std::erase_if(others,
                  [&](const Fault& fault) { return fault.os_code == refusal->fault().os_code; });
    if (!others.empty()) throw Error(std::move(others));
    return refusal;
  }
  for (aio::File& file : files) {
    file.sync();
    file.close();
  }
  return std::nullopt;
}

} // namespace

bool write_outputs(aio::Context& context, const TensorSet& source, const AtomicOutput& staged,
                   std::span<const OutputFile> outputs, const aio::VolumeStatus& volume) {
  const auto refusal = write_as_read(context, source, staged, outputs, !volume.in_memory);
  if (refusal) context.note_fallback(aio::in_order_fallback(*refusal));
  return !refusal;
}

// A window at a time is put together in memory. A zip entry's CRC comes before its bytes, so those
// are read twice.
void produce_in_order(aio::Context& context, const TensorSet& source, const OutputFile& output,
                      const FunctionSink::Write& take) {
  Parts parts(output);
  if (parts.has_crcs()) {
    std::vector<Wanted> wanted;
    parts.add_to(wanted, std::bind_front(&Parts::add_to_crc, &parts));
    source.load(wanted, std::nullopt);
  }
  std::map<std::uint64_t, std::string> records = parts.zip_records();
  if (!output.header.empty()) records[0] = output.header;

  const std::uint64_t window_bytes =
      std::min<std::uint64_t>(64 * context.options().block_size_bytes, 64U << 20U);
  const aio::Buffer window(std::min(output.size_bytes, window_bytes));
  for (std::uint64_t begin = 0; begin < output.size_bytes; begin += window.size()) {
    const std::uint64_t end = std::min(begin + window.size(), output.size_bytes);
    const Put put = [&](std::uint64_t offset, std::span<const std::byte> bytes) {
      const std::uint64_t from = std::max(offset, begin);
      const std::uint64_t to = std::min(offset + bytes.size(), end);
      if (from < to) std::memcpy(window.data() + (from - begin), &bytes[from - offset], to - from);
    };
    std::memset(window.data(), 0, window.size());
    for (const auto& [offset, record] : records) put(offset, bytes_of(record));
    std::vector<Wanted> wanted;
    parts.add_to(wanted, put);
    source.load(wanted, {{begin, end}});
    take(begin, window.bytes().first(end - begin));
  }
}

void write_output_in_order(aio::Context& context, const TensorSet& source,
                           const AtomicOutput& staged, const OutputFile& output) {
  aio::File file(context, staged.path_for(output.path), staged.limit_for(output.path));
  produce_in_order(context, source, output,
                   [&](std::uint64_t offset, auto bytes) { file.write(offset, bytes); });
  file.sync();
  file.close();
}

} // namespace dscheckpoint::interop
