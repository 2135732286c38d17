"""Memory is searched by words in any script."""

import unicodedata

import pytest

from agentkit import MemoryStore
from agentkit_loop import Memory

FACTS = [
    ("저는 부산에 삽니다", ["부산", "부산에서", unicodedata.normalize("NFD", "부산")]),
    ("개를 키워요", ["개", "개가"]),
    ("부모님은 iPhone을 써요", ["부모", "iphone"]),
    ("ฉันอาศัยอยู่ที่เชียงใหม่", ["เชียงใหม่", "ไปเชียงใหม่กัน"]),
    ("ผมแพ้ยาและถั่วลิสง", ["ถั่ว", "ยา"]),
    ("ខ្ញុំរស់នៅភ្នំពេញ", ["ភ្នំពេញ"]),
    ("أسكن بالقاهرة", ["القاهرة", "قاهره", "اسكن"]),
    ("أُحِبُّ الْقَهْوَةَ", ["قهوة", "والقهوة"]),
    ("سيارتي بدبي", ["سيارة", "دبي"]),
    ("אני גר בירושלים", ["ירושלים"]),
    ("मैं दिल्ली में रहता हूँ।", ["दिल्ली"]),
    ("मुझे दाल पसंद है", ["दाल"]),
    ("Mora em São Paulo", ["sao", "SÃO"]),
    ("Works at a cafe in Łódź", ["café", "lodz"]),
    ("Sống ở Đà Nẵng", ["da nang"]),
    ("İzmir ve Tromsø", ["izmir", "tromso"]),
    ("Μένω στην Αθήνα", ["ΑΘΗΝΑ"]),
    ("住在東京", ["東京"]),
]


@pytest.mark.parametrize(
    ("fact", "query"), [(fact, query) for fact, queries in FACTS for query in queries]
)
async def test_a_query_finds_its_fact_and_no_other(fact, query):
    memory = Memory(MemoryStore())
    await memory.update({f"k{n}": text for n, (text, _) in enumerate(FACTS)}, user_id="sam")
    assert [found.value for found in await memory.search(query, user_id="sam")] == [fact]
