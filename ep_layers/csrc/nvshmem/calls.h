#pragma once

namespace ep {

// For one thread, with no arguments: waits until all of this GPU's puts have landed.
const void* quiet_kernel();

}  // namespace ep
