// One manifest from the parts of many ranks, in time that grows with the number of pieces.
#pragma once

#include "format/notes.hpp"
#include "format/state/merge.hpp"

#include <set>
#include <unordered_map>

namespace dscheckpoint::format {

// Whatever the ranks disagree on is refused as ErrorKind::usage.
class PartMerger {
public:
  // The first part gives the id and the other fields that describe the save. Each part has passed
  // check_contents() and check_extents().
  void add(std::uint32_t rank, Part part);
  // The result has passed them too, as a whole.
  [[nodiscard]] Manifest finish();

private:
  using BoxKey = std::pair<Shape, Shape>;

  struct Replicas {
    Checksum digest;
    std::uint32_t first_rank = 0;
    std::uint32_t holders = 0;
    std::uint32_t seen = 0;
    std::set<BoxKey> stored; // the boxes within it that some rank has written
  };

  struct Record {
    std::uint32_t first_rank = 0;
    std::map<BoxKey, Replicas> replicas;
  };

  using Claimed = std::vector<std::pair<const Box*, Replicas*>>;

  std::size_t place_of(std::uint32_t rank, const TensorInfo& tensor);
  Replicas& add_claim(std::uint32_t rank, std::size_t place, const Claim& claim);
  void add_pieces(TensorInfo& tensor, std::size_t place, const Claimed& claimed);
  void add_alias(std::size_t place, std::size_t target);
  void finish_tensor(std::size_t place);

  Manifest manifest_;
  std::unordered_map<std::string, std::size_t> places_;
  std::vector<Record> records_; // one for each tensor
  std::set<std::string> directories_;
  state::StateMerger state_;
};

} // namespace dscheckpoint::format
