// Compiled once for each MOE_ISA. Nothing here may use the standard library's templates: the
// linker would keep one copy, built for any of the instruction sets.
#include "cpu/kernels.h"

#include "cpu/attention.h"
#include "cpu/deltanet.h"
#include "cpu/latent_split.h"
#include "cpu/multiply.h"

#define MOE_TEXT(x) #x
#define MOE_NAME(x) MOE_TEXT(x)

namespace moe::MOE_ISA {

extern const Kernels kernels = {
    MOE_NAME(MOE_ISA), pack,     multiply,   dequantise,        norm,   activate_all,
    cap_all,           gate,     add_scaled, prepare_attention, attend, attend_latent,
    attend_entries,    convolve, delta_rule,
};

}  // namespace moe::MOE_ISA
