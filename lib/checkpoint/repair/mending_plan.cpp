#include "checkpoint/repair/mending_plan.hpp"

#include "base/failure.hpp"
#include "base/numbers.hpp"
#include "checkpoint/read/shard_reader.hpp"
#include "format/checksum.hpp"
#include "format/galois.hpp"
#include "format/pack.hpp"
#include "format/sealed.hpp"
#include "format/shard.hpp"
#include "store/sealed.hpp"
#include "store/sealed_keeping.hpp"

#include <algorithm>

namespace dscheckpoint::checkpoint {
namespace {

constexpr std::uint64_t comparison_chunk_bytes = std::uint64_t{256} << 10;

// Tells whether a series of pieces is UTF-8 without a NUL.
class TextCheck {
public:
  // Returns false once the pieces cannot be the start of a text.
  bool add(std::span<const std::byte> piece) {
    constexpr std::size_t longest_character = 4;
    rest_.append(reinterpret_cast<const char*>(piece.data()), piece.size());
    std::size_t done = 0;
    char32_t character = 0;
    while (done < rest_.size()) {
      const std::size_t length = decode_utf8(std::string_view(rest_).substr(done), character);
      if (length == 0 || character == 0) break;
      done += length;
    }
    rest_.erase(0, done);
    return rest_.size() < longest_character;
  }

  [[nodiscard]] bool is_text() const { return rest_.empty(); }

private:
  std::string rest_; // from the first byte that is not part of a valid character
};

Fault beyond_repair(const DamageScan& scan, const store::Place& path, const ShardInfo& shard) {
  for (const Patchwork* file : {&scan.content, &scan.parity}) {
    if (file->read_fault() && file->read_fault()->kind == ErrorKind::io) return *file->read_fault();
  }
  const bool copied = scan.content.copy_count() > 1;
  return {.kind = ErrorKind::damaged,
          .cause = shard.parity || shard.xor_parity
                       ? "beyond repair: more is lost than the parity makes up for"
                   : copied ? "beyond repair: the same part is damaged in every copy"
                            : "beyond repair: it was saved without parity",
          .operation = "repair",
          .path = to_utf8(path),
          .advice = "Repair it from another copy, or salvage the intact tensors"};
}

} // namespace

Fault lacks_coding(const store::Place& path) {
  return {.kind = ErrorKind::damaged,
          .cause = "this build lacks ISA-L, and cannot use or mend parity",
          .operation = "repair",
          .path = to_utf8(path),
          .advice = "Repair it with a build that has it"};
}

MendingPlan::MendingPlan(aio::Context& context, const store::Stored& stored,
                         const Verification& found, const RepairSources& sources)
    : context_(context), stored_(stored), found_(found), sources_(sources),
      damaged_(found.shards_with_faults(Finding::Part::shard)) {
  const std::vector<FileInfo>& files = stored.manifest.files;
  for (std::size_t index = 0; index < files.size(); ++index) {
    if (!format::is_small(files[index]) || files[index].data.empty()) continue;
    packs_[files[index].data.front().shard].push_back(index);
  }
}

bool MendingPlan::read_if_there(const std::shared_ptr<store::Object>& object, std::uint64_t offset,
                                std::span<std::byte> out) {
  if (!object || !object->status().regular ||
      !fits(offset, out.size(), object->status().size_bytes)) {
    return false;
  }
  try {
    if (!out.empty()) object->read(offset, out);
    return true;
  } catch (const Error& error) {
    if (!loses_bytes(error)) throw;
    read_fault_ = error.fault();
    context_.warn(text("taking what cannot be read for lost: {}", error.what()));
    return false;
  }
}

bool MendingPlan::holds_text(const std::shared_ptr<store::Object>& file) {
  const std::uint64_t size_bytes = file->status().size_bytes;
  std::vector<std::byte> chunk;
  TextCheck check;
  for (std::uint64_t offset = 0; offset < size_bytes; offset += chunk.size()) {
    context_.poll();
    chunk.resize(std::min(comparison_chunk_bytes, size_bytes - offset));
    if (!read_if_there(file, offset, chunk) || !check.add(chunk)) return false;
  }
  return check.is_text();
}

bool MendingPlan::try_to_mend(std::size_t shard, bool from_others) {
  const ShardInfo& info = stored_.manifest.shards[shard];
  const store::Place path = info.sealed ? store::sealed_path(stored_.directory, *info.sealed)
                                        : stored_.directory / info.name;
  std::vector<ShardCopy> copies{{stored_.directory, info}};
  if (const auto more = sources_.shards.find(info.name); more != sources_.shards.end()) {
    std::ranges::copy(more->second, std::back_inserter(copies));
  }
  const std::size_t turn = mended_.size();
  const XorSource others{&stored_, [this, turn](std::size_t other) {
                           const auto known = mended_.find(other);
                           const bool is_earlier =
                               known != mended_.end() && known->second.turn < turn;
                           return is_earlier ? known->second.shard : nullptr;
                         }};
  auto scan = std::make_unique<DamageScan>(context_, info, copies, from_others ? &others : nullptr);
  if (!scan->enough()) {
    failures_[shard] = beyond_repair(*scan, path, info);
  } else if (!scan->content.has(0, info.size_bytes) && !format::galois::available()) {
    failures_[shard] = lacks_coding(path);
  } else {
    mended_[shard] = {std::make_shared<MendedShard>(context_, path, info, std::move(scan)), turn};
  }
  return mended_.contains(shard);
}

// The verification may have left out shards that share the XOR shard with this one.
void MendingPlan::scan_unverified_beside(std::size_t shard) {
  const std::size_t sum = format::xor_shard_for(stored_.manifest, shard).value();
  for (const std::uint64_t distance : stored_.manifest.shards[sum].xor_parity.value().covers) {
    const std::size_t other = sum - distance;
    if (std::ranges::binary_search(found_.shards, other)) continue;
    if (!mended_.contains(other) && !failures_.contains(other)) try_to_mend(other, false);
  }
}

// Shards that their own parity or a copy can mend come first. The others are then worked out from
// the XOR shard and the mended ones, and each success may help those that have failed so far.
void MendingPlan::scan_damaged() {
  if (std::exchange(has_scanned_, true)) return;
  std::vector<std::size_t> waiting;
  for (const std::size_t shard : damaged_) {
    if (is_pack(shard) || try_to_mend(shard, false)) continue;
    if (format::xor_shard_for(stored_.manifest, shard)) waiting.push_back(shard);
  }
  constexpr unsigned most_failures = 16; // in a row; each try may read from every other shard
  unsigned failure_count = 0;
  for (std::size_t next = 0;
       failure_count < std::min<std::size_t>(most_failures, waiting.size());) {
    next %= waiting.size();
    scan_unverified_beside(waiting[next]);
    if (try_to_mend(waiting[next], true)) {
      waiting.erase(waiting.begin() + static_cast<std::ptrdiff_t>(next));
      failure_count = 0;
    } else {
      ++failure_count;
      ++next;
    }
  }
}

MendedShard* MendingPlan::mended(std::size_t shard) {
  scan_damaged();
  if (!mended_.contains(shard) && !failures_.contains(shard)) try_to_mend(shard, false);
  const auto known = mended_.find(shard);
  return known == mended_.end() ? nullptr : known->second.shard.get();
}

Fault MendingPlan::why_not(std::size_t shard) const { return failures_.at(shard); }

Fault MendingPlan::why_no_copy(const store::Place& path) const {
  return read_fault_.value_or(
      Fault{.kind = ErrorKind::damaged,
            .cause = "beyond repair: no intact copy of a small file is left",
            .operation = "repair",
            .path = to_utf8(path),
            .advice = "Repair it from another copy"});
}

std::optional<SmallOriginal> MendingPlan::original_small_file(std::size_t file) {
  read_fault_.reset();
  context_.poll();
  const FileInfo& info = stored_.manifest.files[file];
  std::string content(info.size_bytes, '\0');
  const auto is_at = [&](const store::Place& path, std::uint64_t offset) {
    return read_if_there(store::open_object(context_, path, {.from_storage = true}), offset,
                         std::as_writable_bytes(std::span(content))) &&
           format::checksum(bytes_of(content)) == info.checksum;
  };
  const auto is_in = [&](const store::Place& seal) {
    return is_at(store::sealed_path(seal, format::whole_part(info)), 0) ||
           std::ranges::any_of(info.data, [&](const Extent& copy) {
             return is_at(seal / stored_.manifest.shards[copy.shard].name,
                          format::shard_header_bytes + copy.offset);
           });
  };
  if (content.empty() || is_in(stored_.directory)) return SmallOriginal{std::move(content), false};
  if (std::ranges::any_of(sources_.seals, is_in)) return SmallOriginal{std::move(content), true};
  return std::nullopt;
}

std::optional<std::vector<std::byte>> MendingPlan::original_pack(std::size_t shard) {
  std::string copies;
  for (const std::size_t file : packs_.at(shard)) {
    const std::optional<SmallOriginal> original = original_small_file(file);
    if (!original) return std::nullopt;
    copies += original->content;
  }
  ShardInfo again;
  std::vector<std::byte> bytes = format::encode_pack(stored_.manifest.id, copies, again);
  if (again.table_checksum != stored_.manifest.shards[shard].table_checksum) return std::nullopt;
  return bytes;
}

std::vector<SuspectFile> MendingPlan::suspect_files() const {
  std::vector<SuspectFile> files;
  for (const format::Unit& unit : format::units_of(stored_.manifest.shards)) {
    const std::optional<SealedPart>& part = stored_.manifest.shards[unit.first_shard].sealed;
    if (part && damaged_.lower_bound(unit.first_shard) !=
                    damaged_.lower_bound(unit.first_shard + unit.shard_count)) {
      files.push_back({*part, unit, std::nullopt});
    }
  }
  for (const std::size_t index : found_.shards_with_faults(Finding::Part::small_file)) {
    files.push_back({format::whole_part(stored_.manifest.files[index]), {}, index});
  }
  return files;
}

bool MendingPlan::visit_original(const SuspectFile& file, const Visit& visit) {
  if (file.small_file) {
    const std::optional<SmallOriginal> original = original_small_file(*file.small_file);
    if (original) visit(0, bytes_of(original->content));
    return original.has_value();
  }
  const aio::Buffer chunk(comparison_chunk_bytes);
  for (std::size_t i = 0; i < file.unit.shard_count; ++i) {
    MendedShard* shard = mended(file.unit.first_shard + i);
    if (shard == nullptr) return false;
    const SealedPart& part = stored_.manifest.shards[file.unit.first_shard + i].sealed.value();
    for (std::uint64_t done = 0; done < part.size_bytes; done += chunk.size()) {
      context_.poll();
      const std::uint64_t size = std::min<std::uint64_t>(chunk.size(), part.size_bytes - done);
      shard->read(format::shard_header_bytes + done, chunk.bytes().first(round_up(size)));
      if (!visit(part.offset + done, chunk.bytes().first(size))) return true;
    }
  }
  return true;
}

std::optional<bool> MendingPlan::equals_original(const SuspectFile& file) {
  const auto object =
      store::open_sealed(context_, stored_.directory, file.part, {.from_storage = true});
  if (!object || !object->status().regular || object->status().size_bytes != file.part.file_bytes) {
    return false;
  }
  bool is_same = true;
  std::vector<std::byte> present;
  const bool is_known = visit_original(file, [&](std::uint64_t offset, auto original) {
    present.resize(original.size());
    is_same = read_if_there(object, offset, present) && std::ranges::equal(present, original);
    return is_same;
  });
  return is_known ? std::optional(is_same) : std::nullopt;
}

bool MendingPlan::differs(const SuspectFile& file) {
  const std::vector<Fault>& faults = found_.report.faults;
  const std::string path = to_utf8(store::sealed_path(stored_.directory, file.part));
  if (file.small_file || std::ranges::find(faults, path, &Fault::path) != faults.end()) return true;
  // A damaged table may have kept the verification from looking at the file.
  return !equals_original(file).value_or(true);
}

bool MendingPlan::looks_edited(const SuspectFile& file) {
  const auto object = store::open_sealed(context_, stored_.directory, file.part, {});
  // An empty file holds nothing that could be lost.
  if (!object || !object->status().regular || object->status().size_bytes == 0) return false;
  // In a bucket nobody finds the file there to edit it. In a folder, a `seal --force` that was cut
  // short may have moved an edited file back to its own name.
  if (!stored_.directory.is_local() && object->path().filename() == file.part.name) {
    return false;
  }
  if (object->status().size_bytes > file.part.file_bytes) return true;
  if (!holds_text(object) || !differs(file)) return false;
  if (equals_original(file).value_or(false)) return false; // only a read of it had failed
  TextCheck original;
  const bool is_known = visit_original(
      file, [&](std::uint64_t /*offset*/, auto piece) { return original.add(piece); });
  return !is_known || original.is_text();
}

std::optional<std::string> MendingPlan::sign_of_edit(const SuspectFile& file) {
  if (looks_edited(file)) return "the file looks edited";
  if (store::sealed_status(context_, stored_.directory, file.part)) return std::nullopt;
  const std::optional<aio::Path> rival = store::find_unlisted_rival(context_, stored_, file.part);
  if (!rival) return std::nullopt;
  return text("the file looks replaced by {}", quote(to_utf8(rival->filename())));
}

bool MendingPlan::mends_all_but(const std::set<std::string>& left) {
  const auto has_original = [&](const Finding& finding) {
    if (left.contains(name_of(stored_.manifest, finding))) return true;
    switch (finding.part) {
    case Finding::Part::manifest_backup: return true;
    case Finding::Part::small_file: return original_small_file(finding.shard).has_value();
    case Finding::Part::parity: return format::galois::available();
    case Finding::Part::shard: break;
    }
    return is_pack(finding.shard) ? original_pack(finding.shard).has_value()
                                  : mended(finding.shard) != nullptr;
  };
  return std::ranges::all_of(found_.findings, has_original) &&
         std::ranges::none_of(suspect_files(), [&](const SuspectFile& file) {
           return store::obstacle_to(context_, stored_.directory, file.part) && differs(file);
         });
}

} // namespace dscheckpoint::checkpoint
