// check_zip(): every CRC of a torch or .npz file in one pass, and what its entries mean.
#include "base/failure.hpp"
#include "base/numbers.hpp"
#include "format/crc32.hpp"
#include "interop/check/file_check.hpp"
#include "interop/numpy/npy.hpp"
#include "interop/torch/torch_file.hpp"
#include "interop/zip/inflater.hpp"

#include <algorithm>
#include <cstring>
#include <unordered_set>

namespace dscheckpoint::interop {
namespace {

class InflatedEntry final : public Source {
public:
  InflatedEntry(const Region& file, const zip::Entry& entry) : inflater_(file), entry_(entry) {}

  void read(std::uint64_t offset, std::span<std::byte> out) const override {
    inflater_.read(entry_, offset, out);
  }

private:
  mutable zip::Inflater inflater_;
  const zip::Entry& entry_;
};

// A file, of which one range has been read already.
class PartlyRead final : public Source {
public:
  PartlyRead(const Region& file, std::uint64_t offset, std::string_view bytes)
      : file_(file), offset_(offset), bytes_(bytes) {}

  void read(std::uint64_t offset, std::span<std::byte> out) const override {
    if (offset < offset_ || !fits(offset - offset_, out.size(), bytes_.size())) {
      return file_.read(offset, out);
    }
    std::memcpy(out.data(), bytes_.data() + (offset - offset_), out.size());
  }

private:
  const Region& file_;
  std::uint64_t offset_;
  std::string_view bytes_;
};

class ZipCheck {
public:
  ZipCheck(aio::Context& context, FileScan& scan, FileCheck& check)
      : context_(context), scan_(scan), check_(check), report_(check.report),
        is_torch_(report_.kind == ForeignKind::torch), entries_(zip::read_directory(scan.region())),
        records_(entries_), states_(entries_.size()) {
    report_.checksummed = !is_torch_ || torch::has_crcs(entries_);
    if (is_torch_) pickle_index_ = records_.find("data.pkl");
  }

  void run() {
    locate_entries();
    std::vector<std::size_t> tasks;
    for (std::size_t i = 0; i < entries_.size(); ++i) {
      if (states_[i].located && (entries_[i].deflated() || i == pickle_index_)) {
        tasks.push_back(i);
      }
    }
    FileScan::Plan plan{.wants = [&](FileScan::Range range) { return !is_all_deflated(range); },
                        .task_count = tasks.size(),
                        .run_task = [&](std::size_t task,
                                        aio::WorkerGroup& group) { examine(tasks[task], group); }};
    if (report_.checksummed) {
      plan.take = [&](std::uint64_t offset, std::span<const std::byte> bytes) {
        take(offset, bytes);
      };
    }
    FileScan::Outcome outcome = scan_.read_all(plan);
    for (Fault& fault : outcome.faults) add_failed_read(std::move(fault));
    if (!outcome.gave_up) judge_entries();
  }

private:
  struct State {
    bool located = false;
    bool unread = false;
    std::atomic<std::uint32_t> crc{0};
    std::optional<Fault> fault;         // in its header, or in inflating it
    std::optional<Fault> content_fault; // in its .npy header or its pickle
    std::vector<std::string> tensors;
  };

  static void noting(std::optional<Fault>& fault, const std::function<void()>& work) {
    try {
      work();
    } catch (const Error& error) {
      if (error.kind() == ErrorKind::interrupted) throw;
      fault = error.fault();
    }
  }

  void take_header(std::size_t index, std::string_view start) {
    zip::Entry& entry = entries_[index];
    State& state = states_[index];
    noting(state.fault,
           [&] { zip::locate(entry, start.substr(0, zip::local_header_bytes(entry))); });
    state.located = !state.fault;
    if (!state.located || is_torch_ || entry.deflated()) return;
    examine_content(index,
                    {std::make_shared<PartlyRead>(scan_.region(), entry.header_offset, start),
                     entry.data_offset, entry.size_bytes});
  }

  void locate_entries() {
    constexpr std::uint64_t lookahead_bytes = 512; // so that the same read brings a .npy header
    std::vector<FileScan::Range> ranges;
    std::vector<std::size_t> indices;
    for (std::size_t i = 0; i < entries_.size(); ++i) {
      std::string_view name = entries_[i].name;
      if (!is_torch_) {
        if (name.ends_with(numpy::array_extension))
          name.remove_suffix(numpy::array_extension.size());
        states_[i].tensors.emplace_back(name);
      }
      const std::uint64_t size = zip::local_header_bytes(entries_[i]);
      if (size == 0) {
        take_header(i, {});
        continue;
      }
      const std::uint64_t room = entries_[i].end_offset - entries_[i].header_offset;
      ranges.push_back({entries_[i].header_offset, std::min(room, size + lookahead_bytes)});
      indices.push_back(i);
    }
    failed_headers_ =
        scan_.read_scattered(ranges, [&](std::size_t index, std::span<const std::byte> bytes) {
          take_header(indices[index], {reinterpret_cast<const char*>(bytes.data()), bytes.size()});
        });
  }

  // The first entry whose room reaches past `offset`.
  [[nodiscard]] std::size_t entry_at(std::uint64_t offset) const {
    return static_cast<std::size_t>(
        std::ranges::upper_bound(entries_, offset, {}, &zip::Entry::end_offset) - entries_.begin());
  }

  [[nodiscard]] bool is_all_deflated(FileScan::Range range) const {
    const std::size_t index = entry_at(range.offset);
    if (index == entries_.size() || !states_[index].located) return false;
    const zip::Entry& entry = entries_[index];
    return entry.deflated() && range.offset >= entry.data_offset &&
           range.offset + range.size_bytes <= entry.data_offset + entry.stored_bytes;
  }

  void take(std::uint64_t offset, std::span<const std::byte> bytes) {
    const std::uint64_t end = offset + bytes.size();
    for (std::size_t i = entry_at(offset); i < entries_.size() && entries_[i].header_offset < end;
         ++i) {
      const zip::Entry& entry = entries_[i];
      if (!states_[i].located || entry.deflated()) continue;
      states_[i].crc ^= zip::crc_share_of(entry, offset, bytes);
    }
  }

  void examine(std::size_t index, const aio::WorkerGroup& group) {
    const zip::Entry& entry = entries_[index];
    State& state = states_[index];
    Region content = scan_.region().part(entry.data_offset, entry.stored_bytes);
    if (entry.deflated()) {
      content = {std::make_shared<InflatedEntry>(scan_.region(), entry), 0, entry.size_bytes};
      noting(state.fault, [&] { state.crc = inflated_crc(content, group); });
      if (state.fault || group.stopping()) return;
    }
    examine_content(index, content);
  }

  void examine_content(std::size_t index, const Region& content) {
    const zip::Entry& entry = entries_[index];
    noting(states_[index].content_fault, [&] {
      if (index == pickle_index_) return examine_pickle(content);
      if (is_torch_ || !entry.name.ends_with(numpy::array_extension)) return;
      zip::about_entry(entry, [&] { numpy::check_arrays(content); });
    });
  }

  static std::uint32_t inflated_crc(const Region& content, const aio::WorkerGroup& group) {
    std::vector<std::byte> buffer(std::min<std::uint64_t>(content.size_bytes, 256 << 10));
    std::uint32_t crc = 0;
    for (std::uint64_t done = 0; done < content.size_bytes && !group.stopping();) {
      const std::span part = std::span(buffer).first(
          std::min<std::uint64_t>(buffer.size(), content.size_bytes - done));
      content.read(done, part);
      done += part.size();
      crc ^= format::crc_share(part, content.size_bytes - done);
    }
    return crc;
  }

  // No other task touches the `tensors` of a torch file's entries.
  void examine_pickle(const Region& content) {
    check_limit("the size of the pickle", content.size_bytes, max_checked_pickle_bytes);
    const std::string source = content.read_text(0, content.size_bytes);
    pickle::Graph graph;
    const pickle::Parsed parsed = pickle::parse(source, graph);
    const auto check_storage = [&](std::string_view key, std::uint64_t needed_bytes) {
      const std::size_t index = records_.storage(key);
      torch::check_storage_size(key, needed_bytes, entries_[index].size_bytes);
    };
    const std::vector<torch::StorageUse> uses = torch::survey(*parsed.root);
    std::vector<std::string>& names = check_.tensor_names.emplace();
    report_.tensor_count = uses.size();
    // An index may also list a value that has no storage, such as a layer's extra state.
    if (const auto* items = torch::dictionary_items(*parsed.root)) {
      std::unordered_set<const pickle::Value*> seen;
      for (std::size_t i = 0; i < items->size(); i += 2) {
        const pickle::Value& key = *(*items)[i];
        if (key.kind == pickle::Kind::string && seen.insert(&key).second)
          names.emplace_back(key.bytes);
      }
      check_.root_keys = names;
    }
    for (const torch::StorageUse& use : uses) {
      names.push_back(use.name);
      if (const auto index = records_.find(text("data/{}", use.key))) {
        states_[*index].tensors.push_back(use.name);
      }
    }
    for (const torch::StorageUse& use : uses) {
      amending([&] { check_storage(use.key, use.reach_bytes); },
               [&](Fault& fault) { fault.tensors = {use.name}; });
    }
    for (const pickle::Value* id : parsed.persistent_ids) {
      const torch::Storage storage = torch::parse_storage(*id);
      check_storage(storage.key, storage.size_bytes);
    }
  }

  void add_failed_read(Fault fault) {
    for (std::size_t i = entry_at(fault.offset.value_or(0)); i < entries_.size(); ++i) {
      const zip::Entry& entry = entries_[i];
      if (!overlaps(fault, {entry.header_offset, entry.end_offset - entry.header_offset})) break;
      states_[i].unread = true;
      fault.files.push_back(entry.name);
      fault.tensors.insert(fault.tensors.end(), states_[i].tensors.begin(),
                           states_[i].tensors.end());
    }
    report_.faults.push_back(std::move(fault));
  }

  // A wrong CRC explains a malformed content, and is the one fault reported.
  std::optional<Fault> fault_of(std::size_t index) {
    State& state = states_[index];
    const zip::Entry& entry = entries_[index];
    if (state.fault || !state.located || state.unread) return state.fault;
    if (report_.checksummed) {
      report_.bytes_checked += entry.stored_bytes;
      if (state.crc != entry.crc) return zip::crc_fault(entry, state.crc);
    }
    if (!state.content_fault || state.content_fault->kind != ErrorKind::usage) {
      return state.content_fault;
    }
    context_.warn(text("the structure of the entry {} was not checked: {}", quote(entry.name),
                       state.content_fault->cause));
    return std::nullopt;
  }

  void judge_entries() {
    for (Fault& fault : failed_headers_) {
      const bool known = std::ranges::any_of(report_.faults, [&](const Fault& other) {
        return overlaps(other, {fault.offset.value_or(0), fault.bytes_expected.value_or(0)});
      });
      if (!known) add_failed_read(std::move(fault));
    }
    std::vector<std::optional<Fault>> faults;
    for (std::size_t i = 0; i < entries_.size(); ++i) faults.push_back(fault_of(i));
    // Names from a damaged pickle may be wrong.
    const bool named =
        !pickle_index_ || !faults[*pickle_index_] || !faults[*pickle_index_]->tensors.empty();
    if (!named) check_.tensor_names.reset();
    for (std::size_t i = 0; i < entries_.size(); ++i) {
      if (!faults[i]) continue;
      Fault& fault = report_.faults.emplace_back(std::move(*faults[i]));
      if (!fault.tensors.empty()) continue;
      fault.files = {entries_[i].name};
      if (named) fault.tensors = states_[i].tensors;
      if (!fault.offset) fault.offset = entries_[i].header_offset;
    }
    if (!is_torch_) report_.tensor_count = entries_.size();
  }

  aio::Context& context_;
  FileScan& scan_;
  FileCheck& check_;
  ForeignReport& report_;
  bool is_torch_;
  std::vector<zip::Entry> entries_;
  torch::Records records_;
  std::vector<State> states_;
  std::optional<std::size_t> pickle_index_;
  std::vector<Fault> failed_headers_;
};

} // namespace

void check_zip(aio::Context& context, FileScan& scan, FileCheck& check) {
  ZipCheck(context, scan, check).run();
}

} // namespace dscheckpoint::interop
