#include "checkpoint/run/step.hpp"

#include <algorithm>
#include <tuple>

namespace dscheckpoint::checkpoint {
namespace {

const LaunchSpan* span_with(const Lineage& lineage, const std::string& launch,
                            std::uint64_t sequence) {
  const auto found = std::ranges::find_if(lineage, [&](const LaunchSpan& span) {
    return span.first <= sequence && sequence <= span.last &&
           (span.launch.empty() || span.launch == launch);
  });
  return found == lineage.end() ? nullptr : &*found;
}

// Returns the lowest sequence number in `one` that is not in `other`, or UINT64_MAX if there is
// none.
std::uint64_t parting(const Lineage& one, const Lineage& other) {
  for (const LaunchSpan& span : one) {
    std::uint64_t next = span.first;
    while (const LaunchSpan* shared = span_with(other, span.launch, next)) {
      if (shared->last >= span.last) break;
      next = shared->last + 1;
    }
    if (span_with(other, span.launch, next) == nullptr) return next;
  }
  return UINT64_MAX;
}

} // namespace

bool is_damage(const Error& error) {
  return error.kind() == ErrorKind::damaged || error.kind() == ErrorKind::incomplete;
}

bool saved_before(const Step& one, const Step& other) {
  const auto place = [](const Step& step) {
    return std::tuple(!step.has_manifest() && !step.plain, step.of_this_run, step.sequence,
                      step.step);
  };
  return place(one) < place(other);
}

bool is_same_save(const Step& one, const Step& other) {
  return std::tie(one.step, one.sequence, one.launch, one.created) ==
         std::tie(other.step, other.sequence, other.launch, other.created);
}

bool is_in(const Lineage& lineage, const Step& step) {
  return step.of_this_run && span_with(lineage, step.launch, step.sequence) != nullptr;
}

Lineage extended(Lineage earlier, const std::string& launch, std::uint64_t sequence) {
  constexpr std::size_t named_launches = 16;
  if (!earlier.empty() && earlier.back().launch == launch) {
    earlier.back().last = sequence;
    return earlier;
  }
  earlier.push_back({launch, sequence, sequence});
  // Two old spans without a gap between them are merged into one. That keeps the lineage short in a
  // program that makes a Manager for every save.
  if (earlier.size() > named_launches + 1) {
    const auto old = earlier.end() - named_launches - 1;
    if (old->first == (old - 1)->last + 1) {
      *(old - 1) = {"", (old - 1)->first, old->last};
      earlier.erase(old);
    }
  }
  return earlier;
}

// In a run with a mirror, sequence numbers are times. Two branches overlap in time if each has a
// save that is later than the other's first.
bool have_forked(const Step& one, const Step& other) {
  return !is_in(one.lineage, other) && !is_in(other.lineage, one) &&
         one.sequence > parting(other.lineage, one.lineage) &&
         other.sequence > parting(one.lineage, other.lineage);
}

} // namespace dscheckpoint::checkpoint
