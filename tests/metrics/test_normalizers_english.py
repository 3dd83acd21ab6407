"""English pairs under the default normalizer. Each is scored in both directions."""

import pytest

from pytest_asrdiff.metrics.scoring import Scorer, score, spell_out


def parse_pairs(table):
    return [tuple(map(str.strip, row.split(" | "))) for row in table.strip().splitlines()]


EQUIVALENT = parse_pairs("""
'Well,' she said -- "no!" | well she said no
they’ll say we’ve won | they will say we have won
he's gone and she'd left | he has gone and she had left
I won't, I can't | I will not I cannot
it isn't | it's not
you shouldn't've | you should not have
let's go, Ann's not here | let us go Ann is not here
gonna be OK | going to be okay
any one of the room mates | anyone of the roommates
to day or to night | today or tonight
e-mail the Wi-Fi key | email the wifi key
co-operate on the web site | cooperate on the website
my neighbour's grey theatre | my neighbor's gray theater
we realised and tokenised | we realized and tokenized
a naïve café | a naive cafe
the U.S.A. and the BBC | the USA and the b b c
go to the ER | go to the er
AT&T | a t and t
MP3 | m p three
COVID-19 | covid nineteen
Mrs. Day and Prof. Li | missus day and professor li
St. Paul lives on Elm St. | saint paul lives on elm street
MR BROWN | Mr. Brown
Gen. Lee Jr. vs. us, etc. | general lee junior versus us et cetera
Henry VIII | henry the eighth
No. 5 and #6 | number five and number six
1,234,567 | one million two hundred and thirty four thousand five hundred and sixty seven
1,200 | twelve hundred
1,000 | 1000
1,999 | 1999
a thousand and one | 1001
two hundred and six | two hundred six
the 100 days | the hundred days
2.5 million | two and a half million
2.5 million | 2,500,000
1 million | a million
0.25 | point two five
3.14 | three point fourteen
$1 | a dollar
$0.99 | ninety nine cents
$0.50 | 50¢
$5.05 | five dollars and five cents
$20.00 | twenty dollars
$19.99 | 19 dollars 99
£3.20 | three pounds twenty
€1,500 | fifteen hundred euros
40 € | €40
¥300 | three hundred yen
$3.2bn | three point two billion dollars
$5k | five thousand dollars
EUR 7 million | seven million euros
a $5 bill | a five dollar bill
$5-10 | five to ten dollars
-$4 | minus four dollars
7:05 | seven oh five
7:05 | seven o five
9:00 | nine o'clock
9:00 a.m. | nine AM
6pm | six p m
6:45 PM | six forty-five p.m.
at 10.30 | at 10:30
18:00 | eighteen hundred
9am-5pm | nine a m to five p m
March 3rd, 2021 | march third twenty twenty one
March 3 | march the third
Sept. 11 | september eleventh
4 July 1776 | the fourth of july seventeen seventy six
2024-01-05 | january fifth twenty twenty four
12/25/2020 | december twenty fifth two thousand and twenty
1905 | nineteen oh five
1900 | nineteen hundred
2008 | two thousand and eight
1066 | ten sixty six
the 1980s and '90s | the nineteen eighties and nineties
the 2000s | the two thousands
1914–1918 | nineteen fourteen to nineteen eighteen
555-0142 | five five five oh one four two
(415) 555-2671 | 4155552671
1-800-555-0199 | one eight hundred five five five zero one nine nine
007 | double oh seven
90210 | nine oh two one zero
room 101 | room one oh one
4 8 15 | four eight fifteen
1/2 | a half
¾ | three quarters
2/3 | two thirds
1½ cups | one and a half cups
2 1/4 | two and a quarter
1/2 cup | half a cup
24/7 | twenty four seven
pages 5-10 | pages five to ten
between 5-10 | between five and ten
10-20% | ten to twenty per cent
won 3-2 | won three two
50-50 | fifty fifty
the 102nd and 100th | the hundred and second and one hundredth
5 kg | five kilos
five kg | 5 kilograms
a 20mm bolt | a twenty millimetre bolt
twenty mm | 20 mm
1 km | one kilometre
60 mph | sixty miles an hour
80 km/h | eighty kilometers per hour
−3°C | negative three degrees celsius
12 m² | twelve square meters
5'10" | five foot ten
2 + 2 = 4 | two plus two equals four
4x4 | four by four
version 3.11.2 | version three point eleven point two
jo@example.com | jo at example dot com
from 1500 to a hundred and five | from one thousand five hundred to 105
ＡＢＣ １２ ﬁne | abc twelve fine
co\u00adoperate | cooperate
er, well, erm, hmm, mm, yes | well yes
mm-hmm | mhm
uh-huh | uh huh
the police man | the policeman
someone's calling | someone is calling
10 000 | ten thousand
50%-60% | fifty to sixty percent
12 in wide | twelve inches wide
3x <5 | three times less than five
[Music] go (laughs) <sil> on <|endoftext|> | go on
""")

DIFFERENT = parse_pairs("""
we'll go | well go
it's red | its red
I'd go | id go
he is gone | he has gone
the cat's toy | the cats toy
the cat's toy | the cat has toy
the cats' toy | the cat's toy
I won't | I want
can't | cant
she did | she didn't
the rapist | therapist
not able | notable
no thing | nothing
no table | notable
car pet | carpet
in justice | injustice
1,5 | 15
<5 | 5
10 m | 10 million
a typical day | atypical day
man's laughter | manslaughter
a nice house | an ice house
re-sign | design
four | for
a book | 1 book
oh no | zero no
13 | thirty
1.5 | 15
1.05 | 1.5
0.5 | 5
.5 | 5
3.15 grams | three fifteen grams
1/2 | 12
1½ | 11/2
10² | 102
1-2 | 12
5-10 | five ten
2 100 | two hundred
100 | 1000
1,500 | 15
2 million | 2 billion
one hundred and five hundred | one hundred five hundred
3rd | three
-7 | 7
+7 | -7
$5 | 5
$5 | £5
$1.50 | $150
$1.50 | 150
$1.05 | $1.50
$0.50 | $50
send $250 | send two hundred fifty dollar
5% | 5
5 mg | 5 g
5 mm | 5 m
twenty mm | twenty
20°C | 20°F
20°C | twenty degrees
6 am | 6 pm
6 pm | 6
7:05 | 7:50
9:00 | nine hundred
1980s | 1980
March 3rd | March 4th
Mr. Day | Mrs. Day
see Dr. Jones | see drive jones
C++ | C
go to the ER | go to the
uh-uh | uh-huh
uh-huh | huh
mm-hmm | hmm
to err | to
press <enter> now | press now
say [not him] now | say now
pummelled | pummel
the cause | the because
""")

ONE_ERROR = parse_pairs("""
1984 | nineteen eighty five
1984 | 1985
1984 | one thousand nine hundred eighty five
1984 | one thousand eight hundred and eighty four
$342 | three hundred and fifty two dollars
$342 | three hundred and forty two euros
$1.50 | one dollar sixty
12345 | one two three four six
555-0142 | five five five oh one four three
10:30 pm | ten thirteen p m
3.25 | three point three five
I don't know | I do know
""")


def parametrize_symmetric(table):
    return pytest.mark.parametrize(("first", "second"), table + [pair[::-1] for pair in table])


@parametrize_symmetric(EQUIVALENT)
def test_equivalent_forms_have_no_errors(first, second):
    result = score(first, second)
    assert result.errors == 0, result.diff()
    assert result.cer == 0


@parametrize_symmetric(EQUIVALENT)
def test_error_next_to_equivalent_forms_is_counted(first, second):
    result = score(f"red; {first}; cat", f"blue; {second}; cat")
    assert result.errors == 1, result.diff()


@parametrize_symmetric(DIFFERENT)
def test_different_forms_have_errors(first, second):
    assert score(first, second).errors > 0


@parametrize_symmetric(ONE_ERROR)
def test_partly_wrong_form_has_one_error(first, second):
    result = score(first, second)
    assert result.errors == 1, result.diff()


def test_equivalences_are_matched_in_long_text():
    written, spoken = ("; then we go on; ".join(side) for side in zip(*EQUIVALENT, strict=True))
    result = score(written, spoken)
    assert result.errors == 0, result.diff()


def test_long_segment_without_exact_match_is_reconciled():
    written, spoken = "it's 5 to day " * 100, "it is five today " * 100
    assert score(written, spoken).errors == 0
    assert score("17; " * 300, "one seven " * 300).errors == 0
    assert score("17; " * 300, "one seven " * 299).errors == 1


def test_adjacent_numbers_are_matched():
    digits = "".join(str(number * 7919 % 9000 + 1000) + " " for number in range(100))
    assert score(digits, spell_out(" ".join(digits))).errors == 0
    assert score(spell_out(" ".join(digits)), digits).errors == 0


def test_reference_keeps_spelling_and_contractions():
    assert Scorer().tokenize("I don't like the colour.") == ("i", "don't", "like", "the", "colour")


@pytest.mark.parametrize(
    ("text", "spoken"),
    parse_pairs("""
    It costs $1.50, Mr. Li! | It costs one dollar and fifty cents, Mister Li!
    Meet at 7:05pm on March 3. | Meet at seven oh five p.m. on March third.
    At 9:00, it was -5°C. | At nine o'clock, it was minus five degrees Celsius.
    A 20 mm bolt (12%) | A twenty millimeter bolt (twelve percent)
    In 1999 & the 1980s | In nineteen ninety nine and the nineteen eighties
    Call 555-0142. | Call five five five zero one four two.
    Dr. Day lives on Elm St. | Doctor Day lives on Elm Street.
    Add 1½ cups, “pages 5–10” | Add one and a half cups, “pages five to ten”
    The 21st MP3 | The twenty first MP three
    It was 50-50. | It was fifty fifty.
    1/2 tsp, 1½ kg | one half teaspoon, one and a half kilograms
    Room １２ | Room twelve
    Um, don’t   go… <unk> | Um, don’t   go… <unk>
    """),
)
def test_spell_out(text, spoken):
    assert spell_out(text) == spoken


@pytest.mark.parametrize(("reference", "hypothesis"), [("B 4 7 A", "B-4-7-A"), ("4 7 K", "4-7-K")])
def test_dash_in_identifier_is_not_read_as_range(reference, hypothesis):
    assert not score(reference, hypothesis).errors
