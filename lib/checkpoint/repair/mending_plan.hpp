// What a repair can give back, and from where. `verify` and `repair` both go by this plan, so they
// agree. It only reads.
#pragma once

#include "checkpoint/read/verify.hpp"
#include "checkpoint/repair/shard_rebuild.hpp"
#include "format/xor_parity.hpp"

namespace dscheckpoint::checkpoint {

struct RepairSources {
  std::map<std::string, std::vector<ShardCopy>> shards; // the other copies, by our shard's name
  std::vector<store::Place>
      seals; // where the seal of each copy of a sealed folder or file would be
};

// A sealed file that failed its check, or whose shards did.
struct SuspectFile {
  SealedPart part;
  format::Unit unit;                     // its shards; there are none for a small file
  std::optional<std::size_t> small_file; // its index in the manifest's files
};

struct SmallOriginal {
  std::string content;
  bool from_copy = false; // and not from the seal
};

// For one thread. The damaged shards are scanned when the first of them is asked for.
class MendingPlan {
public:
  // All arguments outlive the plan.
  MendingPlan(aio::Context& context, const store::Stored& stored, const Verification& found,
              const RepairSources& sources);

  // The original of a shard that is not a pack, damaged or not. Null if it is beyond repair.
  MendedShard* mended(std::size_t shard);
  [[nodiscard]] Fault why_not(std::size_t shard) const; // after mended() has given null

  [[nodiscard]] bool is_pack(std::size_t shard) const { return packs_.contains(shard); }
  // Each is none if it is beyond repair.
  std::optional<std::vector<std::byte>> original_pack(std::size_t shard);
  std::optional<SmallOriginal> original_small_file(std::size_t file);
  [[nodiscard]] Fault
  why_no_copy(const store::Place& path) const; // after one of them has given none

  [[nodiscard]] std::vector<SuspectFile> suspect_files() const;
  // Whether the file's own bytes are wrong. Otherwise only its shards are damaged.
  bool differs(const SuspectFile& file);
  // Why somebody may have meant the difference, or none. The file may have grown, may still be
  // valid text, or may be gone because other weights have taken its place.
  std::optional<std::string> sign_of_edit(const SuspectFile& file);

  // Whether every fault can be mended, other than those of the sealed files with these paths.
  bool mends_all_but(const std::set<std::string>& left);

private:
  struct Mended {
    std::shared_ptr<MendedShard> shard;
    std::size_t turn; // it is worked out only from shards that had an earlier turn
  };

  // Returns false if the object does not have the range, or has lost it.
  bool read_if_there(const std::shared_ptr<store::Object>& object, std::uint64_t offset,
                     std::span<std::byte> out);
  bool holds_text(const std::shared_ptr<store::Object>& file);
  std::optional<bool> equals_original(const SuspectFile& file); // none if that is not known
  bool looks_edited(const SuspectFile& file);
  void scan_damaged();
  bool try_to_mend(std::size_t shard, bool from_others);
  void scan_unverified_beside(std::size_t shard);
  // Calls `visit` with each piece of the file's original content, until it
  // returns false. Returns false if the original is not known.
  using Visit = std::function<bool(std::uint64_t offset, std::span<const std::byte>)>;
  bool visit_original(const SuspectFile& file, const Visit& visit);

  aio::Context& context_;
  const store::Stored& stored_;
  const Verification& found_;
  const RepairSources& sources_;
  std::set<std::size_t> damaged_;
  std::map<std::size_t, std::vector<std::size_t>> packs_; // the files that each one holds
  bool has_scanned_ = false;
  std::map<std::size_t, Mended> mended_;
  std::map<std::size_t, Fault> failures_;
  std::optional<Fault> read_fault_; // the last of read_if_there()
};

// The fault for work that needs Reed-Solomon coding in a build without it.
Fault lacks_coding(const store::Place& path);

} // namespace dscheckpoint::checkpoint
